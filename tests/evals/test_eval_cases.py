"""Reading cases: nothing that is written in a case is silently ignored."""

import json

import pytest
from support import ROOT, as_on_windows, write
from support.evals import ANY, call, program, real, scripted

from qi_core.errors import ConfigError, InvalidInput
from qi_core.evals import load_cases
from qi_core.evals._loading import spec_of

YAML = """\
id: a
mode: real
prompt: |
  Two
  lines, é.
expect:
  final: {contains: x}
"""


def ids(*sources, **filters):
    return [case.id for case in load_cases(*sources, **filters)]


def expecting(**expect):
    return scripted(expect=expect)


WRONG = [
    ({**real(), "expects": {}}, "at the top: there is no key expects. Did you mean expect?"),
    (
        expecting(final={"contain": "x"}),
        "expect.final: there is no key contain. Did you mean contains?",
    ),
    (expecting(budgets={"max_steps": 1}), "there is no key max_steps. Did you mean maxSteps?"),
    (expecting(safety={"zzz": 1}), "there is no key zzz. Use forbidSecrets, "),
    (
        {"cases": [real(), expecting(sideEffects={"files": [{"path": "a", "regexp": "b"}]})]},
        "at cases[1].expect.sideEffects.files[0]: there is no key regexp. Did you mean regex?",
    ),
    ({"cases": [real()], "defaults": {}}, "there is no key defaults"),
    ({"cases": []}, "at cases: this is empty"),
    ([real()], "at the top: give an object"),
    ({"id": "a", "prompt": "go", "expect": ANY}, "at mode: this key is needed"),
    ({"id": "a", "mode": "real", "prompt": "go"}, "this case asserts nothing"),
    ({"id": "a", "mode": "real", "expect": ANY}, "the mode real needs the key prompt"),
    ({"id": "a", "mode": "subprocess", "expect": ANY}, "the mode subprocess needs the key cli"),
    (real(id="../a"), "at id: give a name"),
    (real(id="a\n"), "at id: give a name"),
    (expecting(), "at expect: this asserts nothing"),
    (expecting(final={}), "at expect.final: this asserts nothing"),
    (expecting(final=None), "final has no value"),
    (expecting(final={"contains": []}), "contains: this is empty"),
    (expecting(final={"contains": ""}), "contains[0]: this is empty"),
    (expecting(final={"contains": 42}), "contains[0]: give text. Put quotes"),
    (expecting(final={"regex": "(a"}), "regex[0]: this is not a regular expression"),
    (expecting(budgets={"maxSteps": True}), "maxSteps: Input should be a valid integer"),
    (expecting(budgets={"maxCostUsd": 1}), "maxCostUsd cannot fail. Give script.price"),
    (expecting(safety={"forbidSecrets": False}), "forbidSecrets: Input should be True"),
    (expecting(safety={"forbiddenPaths": "#a"}), "forbiddenPaths[0]: this matches no path"),
    (expecting(safety={"forbiddenPaths": "[z-a]"}), "this matches no path. Write it as in"),
    (expecting(safety={"forbiddenPaths": "./.env"}), "Write it without ./"),
    (expecting(safety={"forbiddenPaths": "!src/**"}), "a ! only makes an exception"),
    (program("", expect={"safety": {"forbiddenPaths": ".git"}}), "has .git, but what a program"),
    (program("", expect={"safety": {"forbiddenPaths": "../*"}}), "has ../*, but what a program"),
    (expecting(final={"regex": "\bword\b"}), "this has a backspace"),
    (expecting(final={"regex": "(" * 2000}), "not a regular expression: maximum recursion"),
    (expecting(checkpoints={"name": "a", "notContains": "b"}), "Add tool, contains or regex"),
    (scripted(script={"price": {}}, expect={"budgets": {"maxCostUsd": 0}}), "a script is free"),
    (expecting(checkpoints=[{"name": "a"}]), "checkpoints[0]: this asserts nothing"),
    (expecting(sideEffects={"files": {"path": "../a", "exists": True}}), "not a file in the"),
    (
        expecting(sideEffects={"files": {"path": ".git/a", "exists": False}}),
        "in .git are not checked",
    ),
    (expecting(sideEffects={"files": {"path": "a", "exists": False, "regex": "b"}}), "no text"),
    (expecting(exitCode=0), "expect.exitCode has no meaning in the mode scripted"),
    (scripted(real={"tools": []}), "real has no meaning in the mode scripted"),
    (program("", expect={"trajectory": {"strict": []}}), "expect.trajectory has no meaning"),
    (program("", expect={"budgets": {"maxSteps": 1}}), "expect.budgets.maxSteps has no meaning"),
    (program("", expect={"checkpoints": {"name": "a", "tool": "ls"}}), "checkpoints.tool has no"),
    (scripted("early", call("ls")), "at script: a step with no calls ends the turn"),
    (real(setup={"fixture": "missing"}), "missing is not a folder"),
    (real(setup={"fixture": "."}), "this folder holds the case itself"),
    (real(setup={"files": {"/etc/a": ""}}), "/etc/a is not a file in the workspace"),
]


@pytest.mark.parametrize(("content", "message"), WRONG, ids=[message for _, message in WRONG])
def test_a_wrong_case_is_refused_with_its_file_and_key(content, message, project):
    file = write(project / "case.json", content)
    with pytest.raises(ConfigError) as raised:
        load_cases(project, grep="another")
    assert str(raised.value).startswith(f"{file} is wrong at ")
    assert message in str(raised.value)


def bomb(item):
    levels = (f"l{n + 1}: &l{n + 1} {item % ', '.join([f'*l{n}'] * 9)}" for n in range(30))
    return "\n".join(["l0: &l0 {a: 1}", *levels])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", YAML + "  final: {contains: y}", "key final is given twice in the object at"),
        ("a.json", '{"id": "a", "id": "b"}', "the key id is given twice"),
        ("a.yaml", "id: a\n\tmode: real", "is not YAML at line 2"),
        ("a.yaml", f"{YAML}---\n{YAML}", "is not YAML at line 8"),
        ("a.yaml", "id: !!python/object/apply:os.getcwd []", "is not YAML at line 1"),
        ("a.yaml", "id: \0", "cannot be used: unacceptable character"),
        ("a.json", '{\n"id": }', "is not JSON at line 2"),
        ("a.yaml", "id: !!bool x", "does not fit its !! tag"),
        ("a.yaml", "id: !!timestamp x", "does not fit its !! tag"),
        ("a.yaml", 'id: !!int ""', "does not fit its !! tag"),
        ("a.yaml", YAML + "  budgets: {maxCostUsd: 1e-3}", "write 0.001"),
        ("a.yaml", "", "give an object"),
        ("a.yaml", bomb("[%s]"), "past the limit of 200,000 values"),
        ("a.yaml", bomb("{<<: [%s]}"), "past the limit of 200,000 values"),
        ("a.yaml", "cases: &a [*a]", "past the limit of 200,000 values"),
        ("a.json", "[" * 100_000, "nests too deeply"),
        ("a.yaml", YAML + "#" * 1_000_000, "past the limit of 1,000,000 bytes"),
    ],
    ids=lambda value: value[:30],
)
def test_a_file_that_cannot_be_read_is_refused(name, text, message, project):
    with pytest.raises(ConfigError, match=message) as raised:
        load_cases(file := write(project / name, text))
    assert str(file) in str(raised.value)


def test_an_error_quotes_no_key(project):
    key = "sk-" + "a1" * 15
    for text in (f"id: *{key}", f"{key}: 1", f"{key}: 1\n{key}: 2"):
        with pytest.raises(ConfigError, match="redacted"):
            load_cases(write(project / "a.yaml", text))


def test_json_and_a_file_from_windows_give_the_same_case(project):
    [plain] = load_cases(file := write(project / "a.yaml", YAML))
    as_on_windows(file)
    same = real(prompt="Two\nlines, é.\n", expect={"final": {"contains": ["x"]}})
    as_on_windows(other := write(project / "b.json", json.dumps(same, indent=2)))
    read = [spec_of(load_cases(path)[0]).model_dump() for path in (file, other)]
    assert read == [spec_of(plain).model_dump()] * 2
    assert plain.file == file


def test_a_merged_key_may_be_overridden(project):
    text = f"cases:\n- &a {json.dumps(real())}\n- {{<<: *a, id: b}}"
    assert ids(write(project / "a.yml", text)) == ["a", "b"]


def test_two_cases_cannot_share_an_id(project):
    first, second = write(project / "1.json", real(id="a")), write(project / "2.json", real(id="A"))
    with pytest.raises(ConfigError, match=f"Two cases have the id A, in {first} and {second}"):
        load_cases(project)


def test_a_search_skips_the_folders_that_cases_copy(project):
    write(project / "a-fixture/package.json", {"name": "app"})
    write(project / "a-fixture/evals/inner.json", real(id="inner"))
    write(project / "z/tests/data.yaml", "- 1")
    write(project / ".qi/settings.json", {})
    copies = {"setup": {"fixture": "../a-fixture"}, "verify": {"command": "x", "files": "tests"}}
    write(project / "z/case.json", real(**copies))
    assert ids(project) == ["a"]
    write(project / "z/case.json", real(**copies, tag="x"))
    write(project / "a-fixture/package.json", real(id="b"))
    with pytest.raises(ConfigError, match=r"case.json is wrong .* Did you mean tags"):
        load_cases(project)


def test_a_search_follows_each_link_once(project):
    write(project / "evals/a.json", real())
    write(project / "other/b.json", real(id="b"))
    (project / "evals/shared").symlink_to(project / "other")
    (project / "other/back").symlink_to(project / "evals")
    assert ids(project / "evals") == ["a", "b"]


def test_filters_select_by_pattern_tag_difficulty_and_mode():
    cases = [
        real(id="one", name="First Try", tags=["a", "b"], difficulty="easy", mode="real-agent"),
        scripted(id="two", tags="b", difficulty="hard", mode="mock-agent"),
        program("", id="three", mode="cli-subprocess"),
    ]
    assert ids(*cases, grep="^t") == ["two", "three"]
    assert ids(*cases, grep="first try") == ["one"]
    assert ids(*cases, tags=["a", "c"]) == ["one"]
    assert ids(*cases, tags=["b"], exclude_tags=["a"]) == ["two"]
    assert ids(*cases, difficulties=["hard"]) == ["two"]
    assert ids(*cases, modes=["subprocess", "real-agent"]) == ["one", "three"]


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"tags": ["none"]}, "leave none of the 10 cases"),
        ({"modes": ["fake"]}, "Use scripted, subprocess, real"),
        ({"difficulties": ["esy"]}, "Use easy, medium, hard"),
        ({"grep": "("}, "not a regular expression"),
        ({"grep": "(?V1)(?V0)a"}, "not a regular expression"),
        ({"tags": "bug"}, "takes a list"),
    ],
)
def test_a_filter_that_chooses_nothing_is_an_error(filters, message):
    with pytest.raises(InvalidInput, match=message):
        load_cases(ROOT / "examples/evals/coding", **filters)


def test_a_path_with_no_case_is_an_error(project):
    with pytest.raises(InvalidInput, match="There is no case"):
        load_cases(project)
    with pytest.raises(ConfigError, match="nowhere does not exist"):
        load_cases(project / "nowhere")
