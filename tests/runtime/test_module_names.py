"""Several libraries in one program: each is reachable, or the program does not build."""

import subprocess
import sys

import pytest

import tilewright
from support.load import Load
from support.nights import write_dense, write_job
from support.paths import FIXTURES
from tilewright.cli.main import main

STRICT = ("-Wall", "-Wextra", "-pedantic", "-Werror")
CLANG = (sys.executable, "-m", "ziglang", "cc")
ARM = ("arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mfloat-abi=hard", "-nostdlib", "-e", "main")
MAIN = "int other(void);\nint main(void) { return other(); }"
OTHER = "int other(void) { return model_input_count() - 1; }"


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    """A night's folder. The model a has two shapes, and b and c differ only in their weights."""
    folder = tmp_path_factory.mktemp("night")
    write_dense(folder / "a.onnx", rows="N")
    models = [{"path": "a.onnx", "input_shapes": ["x:[1,21]", "x:[8,21]"]}]
    for seed, name in enumerate("bc"):
        models.append({"path": write_dense(folder / f"{name}.onnx", seed).name})
    with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(SystemExit, match="0"):
        Load(monkeypatch)
        main(["nightly", str(write_job(folder, *(model | {"threads": 1} for model in models)))])
    return folder / "artifacts/current"


@pytest.fixture
def build(libraries, tmp_path):
    """Builds `program`. Each source is the libraries whose headers it includes, and its code."""

    def run(*sources, compiler=("cc", "-std=c99"), folder=libraries, ending="so"):
        files, linked = [], {}
        for at, (names, code) in enumerate(sources):
            includes = "".join(f'#include "{name}.h"\n' for name in names.split())
            files.append(tmp_path / f"source{at}.c")
            files[-1].write_text(f"{includes}{code}\n")
            linked |= dict.fromkeys(folder / f"{name}.{ending}" for name in names.split())
        words = [*compiler, *STRICT, f"-I{folder}", *files, *linked, "-o", tmp_path / "program"]
        return subprocess.run(words, capture_output=True, text=True, cwd=tmp_path)

    return run


def assert_runs(built, folder):
    assert built.returncode == 0, built.stderr
    assert subprocess.run(folder / "program").returncode == 0


def assert_clash(built):
    assert built.returncode and "module name model" in built.stderr.replace("_", " "), built.stderr


@pytest.mark.parametrize(
    "compiler", [("cc", "-std=c99"), ("cc", "-O2", "-flto"), ("c++",), CLANG], ids=str
)
@pytest.mark.slow
def test_one_name_for_two_libraries_does_not_build_but_one_header_twice_does(
    compiler, build, tmp_path
):
    assert_runs(build(("b b", MAIN), ("b", OTHER), compiler=compiler), tmp_path)
    assert_clash(build(("b c", MAIN + OTHER), compiler=compiler))
    assert_clash(build(("b", MAIN), ("c", OTHER), compiler=compiler))


@pytest.mark.usefixtures("arm_board")
def test_the_same_holds_for_firmware(build, tmp_path):
    for seed, name in enumerate("bc"):
        model = write_dense(tmp_path / "m.onnx", seed)
        tilewright.compile(model, tmp_path / f"{name}.a", target="cortex-m4")
    how = {"compiler": (*ARM, "-Wl,--gc-sections"), "folder": tmp_path, "ending": "a"}
    assert build(("b b", MAIN), ("b", "int other(void) { return 0; }"), **how).returncode == 0
    assert_clash(build(("b c", MAIN + OTHER), **how))
    assert_clash(build(("b", MAIN), ("c", OTHER), **how))


@pytest.mark.slow
def test_variants_have_names_of_their_own(build, tmp_path):
    code = """int main(void) {
        return model_1x21_input(0)->shape[0] != 1 || model_8x21_input(0)->shape[0] != 8;
    }"""
    assert_runs(build(("a-1x21 a-8x21 a-1x21", code)), tmp_path)


@pytest.mark.slow
def test_the_common_name_means_the_variant_that_a_file_includes(build, tmp_path):
    first = "int other(void);\nint main(void) { return model_input(0)->shape[0] != 1 || other(); }"
    second = """int other(void) {
        model_context *context;
        model_options options = {.size = sizeof options, .threads = 1};
        model_status status = model_create(&options, &context);
        const model_tensor *input = model_input(0);
        model_destroy(context);
        return status != MODEL_OK || input->shape[0] != 8 || MODEL_INTERFACE_VERSION != 1;
    }"""
    assert_runs(build(("a-1x21", first), ("a-8x21", second)), tmp_path)


@pytest.mark.parametrize("compiler", [("cc", "-std=c99"), ("c++",)], ids=str)
def test_a_program_may_declare_the_context_before_a_variants_header(compiler, build, tmp_path):
    code = """struct model_context;
    int threads(struct model_context *);
    #include "a-8x21.h"
    int threads(struct model_context *context) { return model_threads(context); }
    int main(void) {
        model_context *context;
        return model_create(0, &context) != MODEL_OK || threads(context) != 1;
    }"""
    assert_runs(build(("", code), ("a-8x21", ""), compiler=compiler), tmp_path)


def test_a_program_that_was_built_for_the_common_name_runs_a_variant(build, libraries, tmp_path):
    (tmp_path / "a.h").write_bytes((FIXTURES / "output-1/old.h").read_bytes())
    (tmp_path / "a.so").symlink_to(libraries / "a-8x21.so")
    code = "int main(void) { return model_input(0)->shape[0] != 8; }"
    assert_runs(build(("a", code), folder=tmp_path), tmp_path)


@pytest.mark.parametrize("names", ["a-1x21 a-8x21", "a-1x21 b", "b a-1x21"])
def test_the_common_name_is_an_error_where_it_could_mean_two(names, build):
    assert_clash(build((names, MAIN + OTHER)))


def test_a_variant_cannot_hide_a_library_that_has_the_common_name(build):
    assert_clash(build(("a-1x21", MAIN), ("b", OTHER)))
