"""Bad input gets one message with the cause and the remedy, exit 2, and changes no file."""

import random
import sys

import numpy as np
import onnx
import pytest

from support.nets import Net, small_net
from tilewright.errors import InputError
from tilewright.graph.frontends.load import load_model
from tilewright.graph.rewrites import optimise
from tilewright.graph.tensor import MAX_NODES

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
AUTOTVM = b'{"input": ["llvm -keys=cpu", "conv2d_NCHWc.x86", [], {}], "config": {}, "result": []}\n'
WHOLE = small_net().proto().SerializeToString()


@pytest.fixture
def refused(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("out.so", "out.h"):
        (tmp_path / name).write_text("from yesterday")

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def run(*words):
        before = files()
        done = cli(*words)
        assert (done.code, done.out, done.err.count("error: ")) == (2, "", 1), done
        assert files() == before
        return done.err

    return run


@pytest.fixture
def refused_model(refused, tmp_path):
    """Every command that reads a model gives the same message."""

    def run(net, *flags):
        if net is not None:
            net.save(tmp_path / "m.onnx")
        commands = (["compile", "-o", "out.so"], ["tune", "-o", "new.db"], ["tasks"])
        (message,) = {refused(*command, "m.onnx", *flags) for command in commands}
        return message

    return run


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (WHOLE[: len(WHOLE) // 2], "truncated"),
        (WHOLE[:-6], "truncated"),
        (b"<html>Not found</html>", "not an ONNX, TFLite or Keras model"),
        (LFS, "git lfs pull"),
        (b"\x1c\0\0\0TFL3" + bytes(50), "damaged TFLite"),
        (b"PK\x03\x04" + bytes(50), "PyTorch"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model(content, words, refused_model, tmp_path):
    if content is not None:
        (tmp_path / "m.onnx").write_bytes(content)
    assert words in refused_model(None)


def test_all_that_is_unsupported_is_listed_at_once(refused_model):
    n = Net()
    x = n.input(1, 2, 4, 4)
    y = n.Relu(n.Det(n.Det(n.Unknown(x))), secret=1)
    y = n.Pad(y, np.zeros(8, np.int64), mode="mirror")
    deep = n.Conv(n.input(1, 2, 3, 3, 3, 3), n.weights(2, 2, 1, 1, 1, 1))
    moving = n.Unsqueeze(x, n.input(2, dtype="int64"))
    normalised = n.BatchNormalization(x, *[n.weights(2)] * 4, count=3)
    n.returning(y, deep, moving, *normalised, n.Fused(x, domain="vendor"))
    n.input(2, dtype="complex64")
    message = refused_model(n)
    for words in (
        *("Unknown, at 'unknown0'", "Det, at 'det1' and 1 more", "attribute secret", "'mirror'"),
        "input of complex64",
        *("4-D kernel", "axes computed at run time", "outputs of training", "vendor.Fused"),
    ):
        assert words in message


@pytest.mark.parametrize("opset", [6, 999])
def test_an_opset_out_of_range(opset, refused_model):
    n = Net(opset=opset)
    assert f"opset {opset}" in refused_model(n.returning(n.Relu(n.input(1))))


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ("imag:[1,3,24,24]", ["Did you mean 'image'"]),
        ("image:[1,24,24,3]", ["'stem'", "expect 3 input channels", '"image:[1,3,24,24]"']),
        ("image:[1,4,24,24]", ["'stem'", "gets 4", "declares image:[1,3,24,24]"]),
        ("image:[1,3,32,32]", ["'logits'", "expect 576 features"]),
        ("image:[3,24,24]", ["Give 4 sizes"]),
        ("image:[1,3,0,24]", ["'stem'", "leaves it no output", "declares image:[1,3,24,24]"]),
        ("image:[1,3,?,24]", ["open size"]),
        ("image=1,3,24,24", ["Write them as"]),
        ("image:[100000,3,1000,1000]", ["over the limit"]),
    ],
)
def test_wrong_input_shapes(shapes, words, refused_model):
    message = refused_model(small_net(), "--input-shapes", shapes)
    assert [word for word in words if word not in message] == []


def test_oversized_models(refused_model):
    n = Net()
    assert "over the limit" in refused_model(n.returning(n.ConstantOfShape(np.int64([10**6] * 3))))
    n = Net()
    huge = n.Add(n.weights(2**15, 1), n.weights(1, 2**15))
    assert "4,096 MiB of constants" in refused_model(n.returning(n.MatMul(n.input(1, 2**15), huge)))
    n = Net()
    y = n.input(1)
    for _ in range(MAX_NODES + 1):
        y = n.Neg(y)
    assert f"limit of {MAX_NODES:,}" in refused_model(n.returning(y))


@pytest.mark.parametrize(
    ("location", "words"),
    [
        ("../outside.bin", "outside the model's folder"),
        ("{folder}/outside.bin", "outside the model's folder"),
        ("link.bin", "outside the model's folder"),
        ("gone.bin", "does not exist"),
        ("short.bin", "truncated"),
        ("pointer.bin", "git lfs pull"),
    ],
)
def test_bad_external_data(location, words, refused, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (tmp_path / "outside.bin").write_bytes(bytes(4096))
    (folder / "link.bin").symlink_to(tmp_path / "outside.bin")
    (folder / "short.bin").write_bytes(bytes(10))
    (folder / "pointer.bin").write_bytes(LFS)
    proto = small_net().proto()
    tensor = proto.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location.format(folder=tmp_path))
    (folder / "m.onnx").write_bytes(proto.SerializeToString())
    assert words in refused("compile", folder / "m.onnx", "-o", "out.so")


@pytest.mark.slow
def test_altered_models_load_or_are_refused(tmp_path):
    n = Net()
    y = n.Conv(n.input(1, 2, 5, 5), n.weights(2, 1, 1, 1), pads=[1] * 4, strides=[2, 2], group=2)
    y = n.MaxPool(
        n.ConvTranspose(y, n.weights(2, 1, 1, 1), output_padding=[0, 0]), kernel_shape=[2, 2]
    )
    y = n.Reshape(n.Transpose(n.Concat(y, y, axis=1), perm=[0, 2, 3, 1]), np.int64([9, -1]))
    content = (
        n.returning(n.Softmax(n.Gemm(y, n.weights(1, 2), transB=1))).proto().SerializeToString()
    )
    rng, refusals = random.Random(0), 0
    for _ in range(3000):
        altered = bytearray(content)
        altered[rng.randrange(len(altered))] = rng.choice([0, 1, 2, 7, 127, rng.randrange(256)])
        (tmp_path / "m.onnx").write_bytes(altered)
        try:
            optimise(load_model(tmp_path / "m.onnx").graph)
        except InputError:
            refusals += 1
    assert 1000 < refusals < 3000


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (AUTOTVM, "AutoTVM JSON log"),
        (b"\xef\xbb\xbf# tuned on Monday\r\n" + AUTOTVM, "AutoTVM JSON log"),
        (b"some notes\n", "not a tuning log"),
        (LFS, "git lfs pull"),
        ("DROP TABLE tilewright_version", "not a tuning log"),
        ("UPDATE tilewright_version SET version_num = '0099'", "newer Tilewright"),
        (5000, "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.quick_sample(3)
def test_a_file_that_is_no_log(content, words, refused, model, log, sql):
    if isinstance(content, str):
        sql(log, content)
    else:
        log.write_bytes(log.read_bytes()[:content] if isinstance(content, int) else content)
    assert words in refused("compile", model, "-o", "out.so", "--tuning-log", log)
    assert words in refused("tune", model, "-o", log)
    assert words in refused("log", "show", log)


def test_a_missing_log(refused, model):
    assert "does not exist" in refused("compile", model, "-o", "out.so", "--tuning-log", "no.db")
    assert "does not exist" in refused("log", "show", "no.db")


@pytest.mark.real_workers
@pytest.mark.parametrize(("name", "value"), [("PATH", "/nowhere"), ("CC", "false")])
def test_no_linker(name, value, refused, model, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv(name, value)
    monkeypatch.setitem(sys.modules, "ziglang", None)  # as if the extra were not installed
    assert "install gcc" in refused("compile", model, "-o", "out.so")
    assert "install gcc" in refused("tune", model, "-o", "new.db")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("compile m.onnx -o nowhere/out.so", "folder nowhere does not exist"),
        ("compile m.onnx -o m.onnx", "overwrite an input"),
        ("compile m.onnx -o out.h", "End its name in .so"),
        ("compile m.onnx -o out.so -O 4", "0 to 3"),
        ("compile m.onnx -o out.so --target x86-64-v5", "Did you mean"),
        ("compile m.onnx -o out.so --threads 0", "from 1 to"),
        ("compile m.onnx -o out.so --module-name my-net", "letters, digits"),
        ("compile m.onnx -o out.so --dump-code c", "ir, ll, asm"),
        ("compile m.onnx -o out.so --machine x", "--tuning-log too"),
        ("tune -o new.db", "Give a model file"),
        ("tune m.onnx -o m.onnx", "overwrite an input"),
        ("tune m.onnx -o new.db --time soon", "such as 30s"),
        ("tune m.onnx -o new.db --timeout 0s", "above zero"),
        ("tune m.onnx -o new.db --trials -1", "0 or more"),
        ("tune m.onnx -o new.db --tuner xgboost", "Did you mean 'xgb'"),
        ("tune m.onnx -o new.db --tasks 123", "tilewright tasks"),
        ("tune -o new.db --op conv2", "Did you mean 'conv2d'"),
        ("tune -o new.db --op dense", "lacks m, k, n"),
        ("compile m.onnx -o s3://bucket/out.so", "looks like a URL"),
        ("tune m.onnx -o mysql://host/log", "PostgreSQL URL"),
        ("tune m.onnx -o sqlite://", "names no file"),
        ("compile m.onnx -o out.so --module-name pthread", "already has symbols"),
        ("run gone.so", "does not exist"),
        ("run m.onnx", "not a compiled model"),
    ],
)
def test_bad_flags(words, message, refused, tmp_path):
    (tmp_path / "m.onnx").write_bytes(WHOLE)
    assert message in refused(*words.split())


def test_an_oversized_operator(refused):
    assert "over the limit" in refused("tune", "-o", "new.db", "--op", "dense m=1 k=30000 n=30000")


def test_a_pooling_window_with_nothing_in_it(refused_model):
    n = Net()
    y = n.MaxPool(n.input(1, 1, 2, 2), kernel_shape=[2, 2], dilations=[3, 3], pads=[1] * 4)
    assert "nothing but padding" in refused_model(n.returning(y))


def test_bad_files_for_run(refused, library, tmp_path):
    (tmp_path / "cut.so").write_bytes(library.read_bytes()[:-2000])
    assert "truncated" in refused("run", "cut.so")
    (tmp_path / "new.so").write_bytes(library.read_bytes().replace(b'"format": 1', b'"format": 9'))
    assert "newer Tilewright" in refused("run", "new.so")
    np.save("x.npy", np.zeros(3))
    assert "numpy.savez" in refused("run", library, "--inputs", "x.npy")
    np.savez("x.npz", np.zeros(3))
    assert "no input 'arr_0'" in refused("run", library, "--inputs", "x.npz", "--outputs", "out.h")
