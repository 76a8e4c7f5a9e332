import dataclasses
import re

import onnx
import pytest

from docs.tables import DOCS, TABLES, refreshed
from rknn_legalize import Options, records
from rknn_legalize.cli.arguments import parser
from rknn_legalize.targets import measured

PAGES = {page.name: page.read_text("utf-8") for page in DOCS.glob("*.md")}


@pytest.mark.parametrize("name", PAGES)
def test_generated_tables_are_current(name):
    assert refreshed(PAGES[name]) == PAGES[name], "run: python -m docs.tables"


def test_every_table_has_a_place():
    assert set(re.findall(r"generated: (\w+)", "".join(PAGES.values()))) == set(TABLES)


def test_every_option_and_report_field_is_documented():
    for flag in set(re.findall(r"--[a-z-]+", parser().format_help())) - {"--help"}:
        assert flag in PAGES["usage.md"]
    for field in dataclasses.fields(Options):
        assert f"`{field.name}`" in PAGES["usage.md"]
    for record in filter(dataclasses.is_dataclass, vars(records).values()):
        for field in dataclasses.fields(record):
            assert f"`{field.name}`" in PAGES["report.md"]


def test_every_operator_of_opset_19_has_a_placement():
    known = {form.split()[0] for form in measured("placement")["forms"]}
    schemas = [
        s
        for s in onnx.defs.get_all_schemas_with_history()
        if not s.domain and s.since_version <= 19
    ]
    removed = {"Upsample", "Scatter", "CastLike", "GroupNormalization", "If", "Loop", "Scan"}
    assert {each.name for each in schemas} - removed <= known
