"""The manual names all that there is, its links and paths exist, and its examples are right."""

import re
import runpy

import pytest
import typer

from support.paths import REPOSITORY
from support.spaces import CPU_TEMPLATES, GPU_TEMPLATES
from tilewright.cli.main import make_app
from tilewright.codegen import ir
from tilewright.codegen.link.jit import link_harness
from tilewright.codegen.targets.target import make_target
from tilewright.codegen.view import View
from tilewright.compiler.assemble import Built
from tilewright.compiler.workload import Workload
from tilewright.graph.frontends.op_spec import model_of_op
from tilewright.measure.evaluate.cpu import CpuEvaluator
from tilewright.measure.outcome import Timing
from tilewright.measure.timing.cold_cache import CacheState
from tilewright.nightly.job_schema import JOB_KEYS, MODEL_KEYS
from tilewright.search_space.cpu.dense_tiled import TiledDense
from tilewright.search_space.schedule import Schedule

DOCS = REPOSITORY / "docs"
PAGES = sorted(
    [*REPOSITORY.glob("*.md"), *DOCS.rglob("*.md"), *(REPOSITORY / "examples").rglob("*.md")]
)
SOURCE_FOLDERS = (
    *(".ci", "benchmarks", "docs", "examples", "src", "tests"),
    *(path.name for path in (REPOSITORY / "src/tilewright").iterdir() if path.is_symlink()),
)
each_page = pytest.mark.parametrize("path", PAGES, ids=lambda p: str(p.relative_to(REPOSITORY)))


def page(name):
    return (DOCS / name).read_text(encoding="utf-8")


def prose(path):
    """A page without its blocks of code."""
    return re.sub(r"(?ms)^```.*?^```", "", path.read_text(encoding="utf-8"))


def anchors(path):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(path))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_every_relative_link_and_anchor_resolves(path):
    def resolves(link):
        name, _, anchor = link.partition("#")
        target = path.parent / name if name else path
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(path))
    assert [link for link in links if not resolves(link)] == []


@each_page
def test_every_source_path_exists(path):
    folders = "|".join(map(re.escape, SOURCE_FOLDERS))
    names = re.findall(rf"(?<![\w./-])(?:{folders})/[\w./-]*", path.read_text(encoding="utf-8"))
    assert [name for name in names if not (REPOSITORY / name.rstrip(".")).exists()] == []


def test_the_readme_links_to_every_page():
    readme = prose(REPOSITORY / "README.md")
    names = [str(path.relative_to(REPOSITORY)) for path in DOCS.rglob("*.md")]
    assert [name for name in names if f"]({name})" not in readme] == []


def test_the_operator_table_is_the_importers():
    generated = runpy.run_path(DOCS / "reference/operators.py")["page"]()
    assert page("reference/operators.md") == generated, "Run `make operators`."


def test_every_flag_and_template_is_described():
    top = typer.main.get_command(make_app()).commands
    commands = [*top.values(), *top["log"].commands.values()]
    flags = {flag for c in commands for p in c.params for flag in p.opts if flag.startswith("-")}
    assert "--tuning-records" in flags
    assert [flag for flag in flags if f"`{flag}`" not in page("reference/commands.md")] == []
    assert [
        key
        for key in (*JOB_KEYS[:-1], *MODEL_KEYS)
        if f"`{key}`" not in page("reference/job-file.md")
    ] == []
    assert [
        t.name for t in CPU_TEMPLATES if f"`{t.name}`" not in page("internals/extending.md")
    ] == []
    assert [
        t.name for t in GPU_TEMPLATES if f"`{t.name}`" not in page("internals/extending.md")
    ] == []


def test_the_example_key_is_a_real_one():
    op = "conv2d h=56 w=56 cin=64 cout=64 kernel=3 pad=1 tail=bias,relu"
    (task,) = Workload.of(model_of_op(op)).tasks
    example = page("reference/log-format.md").split("```json")[1].split("```")[0]
    assert re.sub(r"\s", "", example) == task.key


def test_the_example_kernel_is_right():
    names = {"ir": ir, "View": View}
    exec(page("internals/extending.md").split("```python")[1].split("```")[0], names)
    example = type(
        "Example",
        (TiledDense,),
        {"emit_layer": names["emit_layer"], "pack_weights": lambda s, c, w: w},
    )
    (task,) = Workload.of(model_of_op("dense m=5 k=7 n=19 tail=bias")).tasks
    target = make_target(threads=1)
    schedule = Schedule(example(task, target), {"threads": 1})
    result = CpuEvaluator(link_harness(), target).measure(
        Built(schedule, schedule.build()), CacheState(), None, check=True
    )
    assert isinstance(result, Timing)
