"""Static libraries for Cortex-M, linked into firmware and run in QEMU."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import tilewright
from support import arm
from support.cases import hard
from support.cases import tflite as lite
from support.cases.quantised import quantised
from support.cases.whole_models import keywords
from support.nets import Net, onnxruntime_outputs, small_net
from tilewright.codegen.targets.isa import MICROCONTROLLERS

M4 = "cortex-m4"
LARGE = ("deconv_stride_5", "conv_odd_size")  # they take the emulator too long

pytestmark = pytest.mark.usefixtures("arm_board")


def printed(model, feeds, folder):
    """What the example's firmware prints, and what compile said that it would need."""
    memory = tilewright.compile(model, folder / "model.a", target=M4).memory
    (folder / "input.bin").write_bytes(arm.joined(feeds))
    return np.float64(arm.firmware(folder)), memory


def sizes(folder):
    """The flash and the RAM of the whole firmware, which has its input in flash."""
    text, data, bss = map(int, tool("size", "firmware.elf", folder).splitlines()[1].split()[:3])
    return text + data, data + bss


def tool(name, arguments, folder):
    return arm.run(f"arm-none-eabi-{name}", *arguments.split(), folder=folder).decode()


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8"])
def test_the_example_prints_the_outputs(dtype, tmp_path):
    m = keywords(dtype)
    numbers, memory = printed(m.save(tmp_path / "net.tflite"), m.feeds, tmp_path)
    np.testing.assert_allclose(numbers, m.expected()[0].ravel(), rtol=0, atol=1e-5)
    assert len(set(numbers)) > 2
    assert 0 < sizes(tmp_path)[0] - memory.flash < 3000  # the start-up code, printing and input


LIMITS = {
    "tflite_sine_float": (8_000, 2_000),
    "tflite_sine_int8": (8_000, 2_000),
    "tflite_kws_int8": (100_000, 32_000),
}


@pytest.mark.parametrize(
    "model", [m for m in hard.REAL if m.parent.name in LIMITS], ids=lambda model: model.parent.name
)
def test_other_peoples_models_fit_and_are_right(model, tmp_path):
    feeds, (expected,) = hard.feeds_and_expected(model)
    numbers, memory = printed(model, feeds, tmp_path)
    np.testing.assert_allclose(numbers, expected.ravel(), rtol=0, atol=1e-5)
    for needs in (sizes(tmp_path), (memory.flash, memory.ram)):
        assert np.less(needs, LIMITS[model.parent.name]).all()


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("target", [isa.name for isa in MICROCONTROLLERS])
def test_every_core_and_float_convention(target, dtype, tmp_path):
    arm.check(keywords(dtype), tmp_path, target)


@pytest.mark.parametrize("name", [name for name in hard.NAMES if name not in LARGE])
def test_hard_cases(name, tmp_path):
    net, expected = hard.case(name)
    arm.check(net, tmp_path, M4, expected)


@pytest.mark.parametrize("name", [n for n in lite.CASES if n.endswith("-int8") or "float_" in n])
def test_tflite_operators(name, tmp_path):
    arm.check(lite.built(name), tmp_path, M4)


@pytest.mark.parametrize("target", [M4, "cortex-m3"])
def test_rounding_without_an_instruction_for_it(target, tmp_path):
    n, values = Net(), [*np.arange(0, 9) / 2, 0.49999997, 2**23 - 0.5, 2**23 + 1, 3e38, np.inf]
    x = n.input(values=[*values, *np.negative(values), np.nan])
    model = n.returning(n.Round(x), n.Floor(x), n.Ceil(x)).save(tmp_path / "net.onnx")
    expected = [function(n.feeds[x]) for function in (np.rint, np.floor, np.ceil)]
    np.testing.assert_array_equal(arm.outputs(model, tmp_path, target, n.feeds, expected), expected)


def needs_of(library):
    return set(re.findall(r" U (\S+)", tool("nm", library.name, library.parent))) - {
        "model_weights"
    }


@pytest.mark.parametrize("layers", ["convolutions", "depthwise", "transposed", "fully_connected"])
def test_int8_layers_have_no_floats_and_no_variables(layers, tmp_path):
    model = lite.built(f"{layers}-int8").save(tmp_path / "net.tflite")
    tilewright.compile(model, library := tmp_path / "model.a", target=M4)
    code = tool("objdump", "-d --no-show-raw-insn model.a", tmp_path)
    instructions = set(re.findall(r":\t([a-z]+)", code))
    assert instructions & {"smlad", "smlabb", "mla"}
    assert [name for name in instructions if name.startswith("v")] == []
    assert all(name.startswith("__aeabi_unwind") for name in needs_of(library))
    assert {
        tuple(line.split()[1:3]) for line in tool("size", "model.a", tmp_path).splitlines()[1:]
    } == {("0", "0")}


@pytest.mark.parametrize("per_channel", [False, True])
def test_onnx_layers_are_requantised_in_integers(per_channel, tmp_path, caplog):
    net = small_net()
    model = quantised(net, tmp_path, per_channel=per_channel)
    expected = onnxruntime_outputs(model, net.feeds)
    (result,) = arm.outputs(model, tmp_path, M4, net.feeds, expected)
    assert abs(result - expected[0]).max() <= 2 / 255 * np.ptp([*expected[0].flat, 0])
    tasks = tilewright.compile(model, tmp_path / "model.a", target=M4).tasks
    assert all("rescale" in task.title for task in tasks)
    assert "Floats are used" not in caplog.text


def product_of_codes(n, rows):
    x = n.DequantizeLinear(n.input(rows, 6, dtype="uint8"), 0.1, np.uint8(9))
    weights = n.DequantizeLinear(n.rng.integers(-127, 128, (6, 5), np.int8), 0.02)
    return n.MatMul(x, weights, output="last")


def test_sums_that_a_constant_spreads_before_they_are_quantised(tmp_path):
    n = Net()
    spread = n.Reshape(n.Add(product_of_codes(n, 1), n.weights(3, 5)), np.int64([15]))
    arm.check(n.returning(n.QuantizeLinear(spread, 1.5, np.uint8(128))), tmp_path, M4, steps=1)


@pytest.mark.parametrize("level", [0, 3])
def test_it_says_so_if_an_integer_layer_needs_floats(level, cli, tmp_path):
    n = Net()
    arm.check(n.returning(product_of_codes(n, 4)), tmp_path, M4)
    flags = ["-o", tmp_path / "model.a", "--target", M4, "-O", level]
    done = cli("compile", tmp_path / "net.onnx", *flags)
    assert "Floats are used to scale the sums of 'last'" in done.err


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_compile_prints_the_memory_that_is_used(dtype, cli, tmp_path):
    m = keywords(dtype)
    words = ["compile", m.save(tmp_path / "net.tflite"), "-o", tmp_path / "model.a", "--target", M4]
    memory, text = json.loads(cli(*words, "--json").out)["memory"], cli(*words).out
    assert f"Flash: {memory['flash']:,} bytes." in text
    assert f"RAM: {memory['ram']:,} bytes" in text
    assert f"#define MODEL_ARENA_BYTES {memory['arena']}\n" in (tmp_path / "model.h").read_text()
    assert 0 <= memory["stack"] - arm.as_firmware(tmp_path, m.feeds, m.expected()).stack_bytes < 16


def test_two_models_in_one_program_and_each_status(tmp_path):
    twice, pick = Net(), Net()
    twice.returning(twice.Mul(twice.input(1), 2.0))
    pick.returning(pick.Gather(np.float32([5, 6, 7]), pick.input(1, dtype="int32")))
    for name, net in {"twice": twice, "pick": pick}.items():
        model = net.save(tmp_path / "net.onnx")
        tilewright.compile(model, tmp_path / f"{name}.a", target=M4, module_name=name)
    main = Path(arm.__file__).with_name("two_models.c")
    assert arm.firmware(tmp_path, MAIN=main, MODELS="twice.a pick.a") == ["All held."]


def test_it_takes_no_compiler_and_gives_the_same_bytes(model, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "false")
    first, second = (tilewright.compile(model, tmp_path / n, target=M4) for n in ("a.a", "b.a"))
    assert first.library.read_bytes() == second.library.read_bytes()
    with pytest.raises(tilewright.InputError, match="firmware"):
        tilewright.load(first.library)


@pytest.mark.parametrize(
    ("attribute", "instructions"), [("+nodsp", r"smlad|[su]xtb16"), ("+nofp", r"\bv[a-z]+\.f32")]
)
def test_a_core_gets_no_instructions_that_it_is_said_to_lack(attribute, instructions, tmp_path):
    def has_them(options):
        model = keywords("int8" if attribute == "+nodsp" else "float32").save(tmp_path / "m.tflite")
        tilewright.compile(model, tmp_path / "m.a", target=f"c -mcpu=cortex-m33 {options}")
        text = arm.run("arm-none-eabi-objdump", "-d", tmp_path / "m.a").decode()
        return bool(re.search(instructions, text))

    assert has_them("")
    assert not has_them(f"-mattr={attribute}")
