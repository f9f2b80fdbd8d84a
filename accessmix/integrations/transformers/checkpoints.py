"""The heads and the state of the terms, in a file beside each of a trainer's checkpoints."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from accessmix.core.sites.tree import Tree
from accessmix.errors import AccessError
from accessmix.integrations.trainers import WrappedMethods
from accessmix.training.attach import Attachment
from accessmix.training.attached.child import without_terms
from accessmix.training.attached.connection import Connection
from accessmix.training.parallel.trainers import TrainerEngine
from accessmix.training.step.state import FILE_NAME

Method = Callable[..., Any]


class Checkpoints:
    def __init__(self, trainer: Any, connection: Connection, methods: WrappedMethods) -> None:
        self._trainer, self._connection, self._aux = trainer, connection, Attachment(connection)
        methods.wrap(trainer, "save_model", self._save_model)
        methods.wrap(trainer, "_load_from_checkpoint", self._load_from_checkpoint)
        methods.wrap(trainer, "_load_best_model", self._load_best_model)
        methods.wrap(trainer, "_save_optimizer_and_scheduler", self._as_plain_model)
        if TrainerEngine(trainer).owns_optimizer:
            methods.wrap(trainer, "_save", self._save_without_heads)
            methods.wrap(trainer, "_load_optimizer_and_scheduler", self._load_after_engine)

    def _save_model(
        self, method: Method, output_dir: str | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        # It is written first, so that it goes along when the folder is pushed to a hub.
        folder = Path(self._trainer.args.output_dir if output_dir is None else output_dir)
        self._aux.save(folder / FILE_NAME, write=self._trainer.args.should_save)
        return self._as_plain_model(method, output_dir, *args, **kwargs)

    def _as_plain_model(self, method: Method, *args: Any, **kwargs: Any) -> Any:
        with self._connection.terms.left_out_of_state_dict():
            return method(*args, **kwargs)

    def _save_without_heads(
        self, method: Method, output_dir: str | None = None, state_dict: Any = None
    ) -> Any:
        """Drop the heads from weights that an engine has gathered from the model's children."""
        return method(output_dir, state_dict=state_dict and without_terms(state_dict))

    def _load_after_engine(self, method: Method, checkpoint: str | None) -> None:
        """Load the terms in the one method that resuming calls if an engine loads the model."""
        method(checkpoint)
        if checkpoint is not None:
            self._load(checkpoint)

    def _load_from_checkpoint(
        self, method: Method, resume_from_checkpoint: str, model: Any = None
    ) -> None:
        with self._without_compile():
            method(resume_from_checkpoint, *([] if model is None else [self._trainer.model]))
        self._load(resume_from_checkpoint)

    def _load_best_model(self, method: Method) -> None:
        with self._without_compile():
            method()
        self._load(self._trainer.state.best_model_checkpoint)

    @contextlib.contextmanager
    def _without_compile(self) -> Iterator[None]:
        """Hide the heads and unwrap a sharded model: compiled, its checkpoint would need them."""
        trainer, model = self._trainer, self._trainer.model
        trainer.model = Tree(model).root if TrainerEngine(trainer).shards_modules else model
        try:
            with self._connection.terms.left_out_of_state_dict():
                yield
        finally:
            trainer.model = model

    def _load(self, folder: str) -> None:
        path = Path(folder, FILE_NAME)
        if path.exists():
            self._aux.load(path)
        elif any(key != "step" and "weight:" not in key for key in self._aux.state_dict()):
            raise AccessError(
                f"{str(path)!r} is missing, so the heads and the state of the terms can't be "
                "restored. If that run had no terms, load its model, and start a new run."
            )
