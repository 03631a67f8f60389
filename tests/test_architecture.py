"""The rules of the architecture page that import-linter can't express."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import heft_likelihoods
from heft_likelihoods.likelihood.nuisances import BUILT_IN_PARAMETERS

PACKAGE_DIRECTORY = Path(heft_likelihoods.__file__).parent
SOURCES = {
    path.relative_to(PACKAGE_DIRECTORY).as_posix(): path.read_text(encoding="utf-8")
    for path in PACKAGE_DIRECTORY.rglob("*.py")
}


def list_string_constants(source):
    nodes = ast.walk(ast.parse(source))
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def test_each_nuisance_name_appears_in_one_module():
    # A name of one letter, such as m or b, also labels fields and formats.
    names = [spec.name for spec in BUILT_IN_PARAMETERS if len(spec.name) > 1 and spec.scope != "bins"]
    modules_by_name = defaultdict(set)
    for module, source in SOURCES.items():
        for constant in list_string_constants(source):
            for name in {constant, constant.removesuffix("_")}.intersection(names):
                modules_by_name[name].add(module)
    assert modules_by_name.keys() == set(names)
    assert {name: modules for name, modules in modules_by_name.items() if len(modules) > 1} == {}


def test_projection_names_no_tracer_kind():
    pattern = re.compile(r"galax|shear|lensing|cmb|kappa|magnification|alignment|\bkinds?\b", re.IGNORECASE)
    matches = {
        module: pattern.findall(source) for module, source in SOURCES.items() if module.startswith("projection/")
    }
    assert matches
    assert not any(matches.values()), matches


def test_no_module_uses_private_jax_interfaces():
    assert [module for module, source in SOURCES.items() if re.search(r"jax\._src|eval_jaxpr", source)] == []


def test_public_names_are_listed_typed_and_documented():
    assert dir(heft_likelihoods) == sorted(heft_likelihoods.__all__)
    imports = [node for node in ast.walk(ast.parse(SOURCES["__init__.py"])) if isinstance(node, ast.ImportFrom)]
    typed_modules = {alias.name: node.module for node in imports for alias in node.names}
    for name in heft_likelihoods.__all__:
        public_object = getattr(heft_likelihoods, name)
        assert public_object.__module__ == typed_modules[name]
        assert public_object.__doc__, name
