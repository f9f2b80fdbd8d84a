"""`Teachers`: runs the teachers of one student, and finds their sites."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import nn

from accessmix import torch_private
from accessmix.capture.collector import Args, Kwargs, SiteTensors
from accessmix.core.sites.selectors import Selector, parse_required
from accessmix.core.sites.tree import bare_model
from accessmix.engines import graphs, sharding
from accessmix.engines.data_parallel import is_distributed
from accessmix.errors import AccessError, add_note, errors_start_with, nearest
from accessmix.model.probing import keeping_modes
from accessmix.model.survey import LanguageModel, way_to
from accessmix.training.parallel.teachers import is_spread, shard_like
from accessmix.training.teachers.arguments import Arguments, arguments_for, copy_arguments, fitted
from accessmix.training.teachers.dumped import DumpedTeacher
from accessmix.training.teachers.live import LiveTeacher
from accessmix.training.teachers.moving_average import MovingAverage, copy_of
from accessmix.training.teachers.teacher import UNNAMED, Teacher, View
from accessmix.training.terms.term import Batch

Indices = tuple[int, ...]
"""Positions among the selectors of a collector, or of all teachers."""


class _Place(NamedTuple):
    """Where one of all the teachers' selectors stands."""

    teacher: str
    position: int


class Teachers:
    sharded_wrapper: Callable[[], nn.Module | None] | None = None
    """A weak reference to the module around the student, if that is sharded."""

    def __init__(self, declared: Mapping[str, Teacher], student: nn.Module) -> None:
        self._by_name: dict[str, LiveTeacher | DumpedTeacher] = {
            name: LiveTeacher(each, student) if each.dump is None else DumpedTeacher(each)
            for name, each in declared.items()
        }
        self._are_sharded = False
        self._without_policy: list[nn.Module] = []
        """The teachers that were sharded here, so that no policy casts their arguments."""
        self._head_averages: dict[str, MovingAverage] = {}
        self._places: list[_Place] = []
        self._heads: dict[str, list[tuple[str, tuple[str, ...]]]] = {}
        self._student = {"model": bare_model(student)}
        self.number = graphs.number_of(self)

    def declared(self) -> Teacher | dict[str, Teacher] | None:
        """The teachers as they would be written to make these again."""
        options = {name: copy.copy(teacher.options) for name, teacher in self._by_name.items()}
        for name, teacher in self._by_name.items():
            if teacher.average is not None:
                options[name].ema = teacher.average.written_decay()
        return options.get(UNNAMED, options or None)

    def set_student(self, student: nn.Module) -> None:
        self._student["model"] = bare_model(student)

    def set_eval_mode(self) -> None:
        with keeping_modes(self._student["model"]):  # The modules that both have keep their mode.
            for model in self.separate_models():
                model.eval()

    def models(self) -> nn.Module | dict[str, nn.Module] | None:
        """The teachers' models, as users read them in `.teacher`."""
        models = {name: teacher.model for name, teacher in self._by_name.items()}
        return models.get(UNNAMED, models or None)

    def separate_models(self) -> list[nn.Module]:
        return [teacher.model for teacher in self._by_name.values() if not teacher.is_student]

    def with_student(self) -> list[nn.Module]:
        return [self._student["model"], *self.separate_models()]

    def averages(self) -> dict[str, MovingAverage]:
        """Those of the model by their teachers' names, and then those of heads."""
        own = {n: t.average for n, t in self._by_name.items() if t.average is not None}
        return {**own, **self._head_averages}

    def average_head(self, teacher: str, term: str, head: nn.Module) -> None:
        """Have a moving average follow `head` too, unless it does already."""
        if f"{teacher}@{term}" not in self._head_averages:
            model = self.averages()[teacher]
            self._head_averages[f"{teacher}@{term}"] = model.of_head(copy_of(head).eval(), head)

    def averaged_head(self, teacher: str, term: str) -> nn.Module:
        if f"{teacher}@{term}" not in self._head_averages:
            raise AccessError(f"The head of {term!r} has no size yet. Call materialize first.")
        return self._head_averages[f"{teacher}@{term}"].teacher

    def averaged_heads(self) -> list[nn.Module]:
        return [each.teacher for each in self._head_averages.values()]

    def trains(self, name: str) -> bool:
        return self._options(name).mode == "train"

    def inputs_of(self, name: str) -> list[str] | dict[str, str] | None:
        return self._options(name).inputs

    def is_view(self, name: str) -> bool:
        return isinstance(self._options(name), View)

    def like_student(self) -> list[str]:
        """The names of the moving averages and the views, which have the student's sites."""
        return [n for n, t in self._by_name.items() if t.average is not None or self.is_view(n)]

    def view_of(self, selectors: list[Selector]) -> tuple[str | None, list[Selector]]:
        """The view that `selectors` are in, if any, and what they select in the student."""
        owners = [self._owner(each) for each in selectors]
        views = {name for name, _ in owners if self.is_view(name)}
        if views and len({name for name, _ in owners}) > 1:
            raise AccessError("one input can't hold the sites of a view and of another teacher.")
        return next(iter(views), None), [selector for _, selector in owners]

    @torch_private.no_graph_of_its_own
    def calls_of_views(
        self, positions: Indices, students: Arguments | None, given: Batch
    ) -> dict[str, Arguments]:
        """What the model is to be called with, for each view that has one of the selectors."""
        calls = {}
        for name, own in self._chosen(positions).items():
            teacher = self._by_name[name]
            if isinstance(teacher, LiveTeacher) and self.is_view(name):
                arguments = arguments_for(teacher.options, students, given, copies=True)
                calls[name] = teacher.prepared(
                    arguments, tuple([self._places[p].position for p in own])
                )
        return calls

    def given_keys(self, positions: Indices) -> list[str]:
        return [key for name in self._chosen(positions) for key in self._options(name).given_keys()]

    def _options(self, name: str) -> Teacher:
        return self._by_name[name].options

    def _owner(self, selector: Selector) -> tuple[str, Selector]:
        """The name of the teacher that `selector` is about, and the selector inside that one."""
        if not self._by_name:
            raise AccessError(f"{selector.text!r} is a teacher's site. Pass teacher=.")
        if UNNAMED in self._by_name:
            return UNNAMED, selector
        name = str(selector.path[0]) if selector.path else ""
        if name not in self._by_name:
            raise AccessError(
                f"{selector.text!r} has to start with a teacher's name."
                + nearest(name, self._by_name)
            )
        return name, selector._replace(path=selector.path[1:])

    def add_selectors(self, selectors: list[Selector], with_gaps: bool, optional: bool) -> Indices:
        start = len(self._places)
        for name, selector in map(self._owner, selectors):
            teacher = self._by_name[name]
            if name and isinstance(teacher, DumpedTeacher):  # A dump knows its sites by their text.
                selector = selector._replace(text=selector.text[len(name) :].removeprefix("."))
            position = teacher.add_selector(selector, with_gaps, optional)
            self._places.append(_Place(name, position))
        return tuple(range(start, len(self._places)))

    def modules_at(self, selector: Selector) -> list[nn.Module]:
        name, selector = self._owner(selector)
        return self._by_name[name].modules_at(selector)

    def add_head(self, text: str) -> None:
        with errors_start_with("head"):
            self._heads[text] = [
                (name, path)
                for name, selector in map(self._owner, parse_required(text))
                for path in self._by_name[name].paths_of_head(selector)
            ]

    def modules_of_head(self, text: str) -> list[nn.Module]:
        return [way[-1] for way in self.ways_to_head(text)]

    def ways_to_head(self, text: str) -> list[list[nn.Module]]:
        """For each module of a head, the modules from its teacher down to it."""
        return [way_to(self._by_name[name].model, path) for name, path in self._heads[text]]

    def language_model_of_head(self, text: str) -> tuple[nn.Module, LanguageModel | None]:
        """The teacher of a head's last module, and the model whose output layer that is, if any."""
        name, path = self._heads[text][-1]
        teacher = self._by_name[name]
        assert isinstance(teacher, LiveTeacher)
        return teacher.model, teacher.survey.output_layers.get(".".join(path))

    def read_models(self, may_wait: bool = False) -> None:
        for teacher in self._by_name.values():
            teacher.read_model(may_wait)

    def _chosen(self, positions: Indices) -> dict[str, list[int]]:
        chosen: dict[str, list[int]] = {}
        for position in positions:
            chosen.setdefault(self._places[position].teacher, []).append(position)
        return chosen

    def before_pass(self, training: bool) -> None:
        student = self._student["model"]
        self.shard()
        for average in self.averages().values():
            average.start(student, training)
        self.read_models()

    def shard(self) -> None:
        """Shard the teachers, once an engine has sharded the student. All ranks have to call it."""
        student = (self.sharded_wrapper and self.sharded_wrapper()) or self._student["model"]
        may_be_spread = is_distributed() or sharding.is_sharded(student)
        if self._by_name and not self._are_sharded and may_be_spread and is_spread(student):
            self._are_sharded = True
            for model in self.separate_models():
                self._without_policy += [] if sharding.is_sharded(model) else [model]
                shard_like(model, student)

    def _is_sharded(self) -> bool:
        return self.sharded_wrapper is not None or sharding.is_sharded(self._student["model"])

    def needs_arguments(self, positions: Indices) -> bool:
        return any([self._options(name).inputs is None for name in self._chosen(positions)])

    def any_takes_arguments(self) -> bool:
        """Whether any teacher is called with the student's arguments."""
        return any(teacher.options.inputs is None for teacher in self._by_name.values())

    @torch_private.no_graph_from_here
    def keep_arguments(self, positions: Indices, args: Args, kwargs: Kwargs) -> Arguments | None:
        """Copy the arguments if a teacher needs them, before the student's pass changes them."""
        return copy_arguments(args, kwargs) if self.needs_arguments(positions) else None

    @torch_private.no_graph_of_its_own
    def run(
        self, positions: Indices, students: Arguments | None, given: Batch, stop: bool
    ) -> dict[int, SiteTensors]:
        """Run the teachers for their sites. With `stop`, only each site's first call is wanted."""
        chosen, sites = self._chosen(positions), {}
        for name, own in chosen.items():
            teacher = self._by_name[name]
            if self.is_view(name):
                continue
            arguments = arguments_for(teacher.options, students, given, copies=len(chosen) > 1)
            if not teacher.is_student and teacher.options.dump is None:
                student, casts = self._student["model"], self._is_sharded()
                is_ours = any([each is teacher.model for each in self._without_policy])
                has_policy = sharding.is_sharded(teacher.model) and not is_ours
                arguments = fitted(arguments, teacher.model, student, casts, has_policy)
            try:
                found = teacher.run(
                    arguments, given, tuple([self._places[p].position for p in own]), stop
                )
            except Exception as error:
                add_note(error, f"The teacher {name!r} raised this.".replace(" ''", ""))
                raise
            prefix = name + "." if name else ""
            for position in own:
                group = found[self._places[position].position]
                sites[position] = {prefix + site: calls for site, calls in group.items()}
        return sites
