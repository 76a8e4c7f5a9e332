"""The package's layers, and the rules as values."""

import ast
import dataclasses
import re
from pathlib import Path

import pytest

from rknn_legalize.options import Keywords, Options
from rknn_legalize.passes import RULES
from rknn_legalize.rewrite.decisions import Plan
from rknn_legalize.rewrite.rules import RuleSet, rule
from rknn_legalize.targets import PLATFORMS, TOOLKITS, measured
from rknn_legalize.targets.profile import form, trap
from sketches.cases import CASES
from sketches.judges.harness import assert_sound, by_plan, candidate, fired
from sketches.probes import edges, traps
from sketches.sketch import sketch

ROOT = Path(__file__).parent.parent
LAYERS = """errors options records ir targets formats legality rewrite passes verify decoders
    csource emulator toolkit partition evaluation precision
    deploy flow search reports result pipeline cli api""".split()


def files_of(layer):
    place = ROOT / "passes" if layer == "passes" else ROOT / "rknn_legalize" / layer
    return sorted(place.rglob("*.py")) or [place.with_suffix(".py")]


def imports(file):
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_imports_only_from_those_above_it(layer):
    allowed = {"__version__", *LAYERS[: LAYERS.index(layer) + 1]}
    for file in files_of(layer):
        own = {name.split(".")[1] for name in imports(file) if name.startswith("rknn_legalize.")}
        assert own <= allowed, file


def test_every_module_is_in_a_layer():
    entries = {path.stem for path in (ROOT / "rknn_legalize").iterdir() if path.name[0] != "_"}
    assert entries - {"py"} == set(LAYERS)


@pytest.mark.parametrize(
    ("folder", "barred"),
    [("sketches", ("tests", "benchmarks")), ("benchmarks", ("tests",)), ("tests", ("benchmarks",))],
)
def test_tests_and_benchmarks_share_only_sketches(folder, barred):
    for file in (ROOT / folder).rglob("*.py"):
        assert not [name for name in imports(file) if name.startswith(barred)], file


@pytest.mark.parametrize("layer", sorted(set(LAYERS) - {"targets"}))
def test_only_targets_name_a_chip_or_a_release(layer):
    names = "|".join(map(re.escape, [*PLATFORMS, *TOOLKITS]))
    for file in files_of(layer):
        tree = ast.parse(file.read_text("utf-8"))
        texts = [
            n.value
            for n in ast.walk(tree)
            if isinstance(n, ast.Constant) and isinstance(n.value, str)
        ]
        assert not [text for text in texts if re.search(names, text)], file


@pytest.mark.parametrize(
    "mistake", [{"stage": "simplfy"}, {"repairs": "conv.kernal"}, {"op": "Cnov"}]
)
def test_misspelt_rule_fails_where_it_is_defined(mistake):
    with pytest.raises(ValueError, match="does not exist"):
        rule(mistake.pop("op", "Conv"), **mistake)(lambda node, target, b: None)


def test_repeated_name_form_or_trap_fails():
    first = RULES["split-kernel"]
    with pytest.raises(ValueError, match="two rules"):
        RuleSet([first, dataclasses.replace(first)])
    for lookup in (form, trap):
        with pytest.raises(LookupError):
            lookup("Sofmax")


@pytest.mark.parametrize("toolkit", TOOLKITS)
def test_profile_is_whole_and_each_fact_has_its_probe(toolkit):
    assert measured("bounds", toolkit).keys() == edges.BOUNDS.keys()
    assert measured("traps", toolkit).keys() == traps.TRAPS.keys()
    assert measured("placement", toolkit)["forms"].keys() == measured("placement")["forms"].keys()


@pytest.mark.parametrize("op", ["Softmax", "Neg", "Transpose", "ReduceMax", "GlobalMaxPool"])
def test_every_change_that_a_search_is_offered_is_exact(op):
    """A repair is offered although its limit holds, so it must not count on that being broken."""
    model = sketch(lambda s: s.node(op, s.Tanh(s.features(1, 8, 3, 5))))
    first = candidate(model, "rk3588", Plan()).rewritten
    offers = [
        offer for node in first.graph.nodes()[2:] for offer in first.driver.remedies_for(node)
    ]
    assert offers
    for _, remedy in offers:
        assert_sound(by_plan(model, "rk3588", Plan().applying(remedy)).report)


def test_run_is_replayed_with_one_decision_changed():
    model = CASES["insert-zeros"].model()
    first = candidate(model, "rv1103b", Plan()).rewritten
    results = [by_plan(model, "rv1103b", Plan()) for _ in "ab"]
    assert results[0].model == results[1].model
    decision = next(each for each in first.driver.decisions if each.taken.rule == "insert-zeros")
    plan = Plan().choosing(decision, None, "a trial")
    other = candidate(model, "rv1103b", plan).rewritten
    assert decision.taken not in [each.taken for each in other.driver.decisions]
    assert fired(by_plan(model, "rv1103b", plan).report) != fired(results[0].report)


def modules_with(test):
    files = [file for layer in LAYERS for file in files_of(layer)]
    trees = {file: ast.walk(ast.parse(file.read_text("utf-8"))) for file in files}
    return {f"{file.parent.name}/{file.stem}" for file in files if any(map(test, trees[file]))}


def calls(node, pattern):
    return isinstance(node, ast.Call) and re.fullmatch(pattern, ast.unparse(node.func))


def test_one_module_writes_the_report():
    def writes(node):
        is_stored = isinstance(getattr(node, "ctx", None), ast.Store)
        is_set = is_stored and re.search(r"\breport\.", ast.unparse(node))
        return is_set or calls(node, r"Report|.*\breport\.\w+\.(append|extend|insert|update|pop)")

    assert modules_with(writes) == {"reports/assemble"}


def test_one_module_calls_the_rewriting():
    def imports_it(node):
        names = {each.name for each in getattr(node, "names", ()) if isinstance(each, ast.alias)}
        return getattr(node, "module", "") == "rknn_legalize.flow.rewriting" and names - {
            "Rewritten"
        }

    assert modules_with(lambda n: imports_it(n) or calls(n, r"rewriting\.\w+")) == {
        "flow/candidate"
    }


def test_only_the_search_loops_over_candidates():
    def makes(node):
        return calls(node, "Candidate") or getattr(node, "attr", "") == "trying"

    def loops(node):
        return isinstance(node, ast.For | ast.While) and any(map(makes, ast.walk(node)))

    assert modules_with(loops) == {"search/loop"}


def test_keywords_are_typed_as_the_options_are():
    assert list(Keywords.__annotations__) == list(Options.__annotations__)
    assert Options.of({"ignore": "lay-out"}).ignore == ["lay-out"]
