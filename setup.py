from setuptools import find_packages, setup

# The Hydra configs stand at the top of the repository, and are installed as a part of the package.
setup(
    packages=[*find_packages(include=["accessmix*"]), "accessmix.conf"],
    package_dir={"accessmix": "accessmix", "accessmix.conf": "conf"},
)
