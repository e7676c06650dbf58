import json
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace

from gauss.engines.dag import drawing
from gauss.engines.dag.view import decode_view
from tests.engines.dag.figures import R, addition
from tests.support.cluster import run_gauss

SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture(scope="module")
def view():
    return drawing.last_rounds(decode_view(addition().p(1).engine.inspect()), 8)


def test_the_terminal_shows_figure_1_with_marks_windows_and_parents(view):
    rows = [line.replace("|", " ").replace("!", "").split() for line in drawing.as_text(view)]
    assert rows[2] == ["round", *map(str, range(R, R + 8))]
    assert rows[3] == ["a", "v0", "R0*", "R0*", "R0*", "[R0]*", "[R0]*", "[R0]*", "[R1]", "R1"]
    assert rows[4][1:4] == ["abc..", "abc..", "abc.."]
    assert rows[11] == ["e", "v4", "[R1]", "[R1]", "[R1]"]


def test_the_picture_has_an_edge_for_each_parent_and_keeps_names_as_text(view):
    name = "<script>&\x1b"
    picture = ElementTree.fromstring(drawing.as_svg(replace(view, member=name, members=(*view.members, name))))
    edges = sum(path.get("d").count("L") for path in picture.iter(f"{SVG}path"))
    assert edges == sum(len(block.parents) for block in view.blocks if block.round > R)
    assert any(text.text.startswith("<script>&") for text in picture.iter(f"{SVG}text"))


def test_an_empty_dag_is_drawn(view):
    empty = replace(view, blocks=())
    assert "v0" in "".join(drawing.as_text(empty))
    ElementTree.fromstring(drawing.as_svg(empty))


def test_the_command_draws_a_simulated_removal(tmp_path):
    done = run_gauss("dag", "--seed", 3, "--change", "remove", "--svg", tmp_path / "dag.svg", "--json")
    blocks = json.loads(done.stdout)["blocks"]
    assert {tuple(block["enabled"]) for block in blocks} == {(0,), (0, 1), (1,)}
    assert {block["config"] for block in blocks if block["author"] == "v5"} == {0}
    assert ElementTree.parse(tmp_path / "dag.svg").getroot().tag == f"{SVG}svg"
    assert "--change needs --seed" in run_gauss("dag", "--change", "add", status=2).stderr
