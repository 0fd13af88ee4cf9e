"""DFT and STFT, against NumPy's transforms in float64 and against ONNX Runtime."""

import numpy as np
import pytest

import tilewright
from support import in_process
from support.lite import Lite
from support.nets import Net, assert_same, onnxruntime_outputs
from tilewright.errors import InputError
from tilewright.graph.frontends.load import load_model

# The parts of the input, the attributes, and the same transform in NumPy.
KINDS = {
    "complex": (2, {}, np.fft.fft),
    "real": (1, {}, np.fft.fft),
    "onesided": (1, {"onesided": 1}, np.fft.rfft),
    "inverse": (2, {"inverse": 1}, np.fft.ifft),
    "to_real": (2, {"inverse": 1, "onesided": 1}, np.fft.irfft),
}


def transform(kind, shape, length=None, axis=1):
    """A model of one DFT, and its exact result."""
    n, (parts, attributes, function) = Net(opset=20), KINDS[kind]
    x = n.input(*shape, parts)
    n.returning(n.DFT(x, np.int64(length) if length else "", np.int64(axis), **attributes))
    y = function(n.feeds[x].astype(float) @ [1, 1j][:parts], length, axis)
    return n, np.stack([y.real, y.imag] if np.iscomplexobj(y) else [y], axis=-1)


def assert_accurate(result, exact):
    assert result.shape == exact.shape
    assert np.linalg.norm(result - exact) < 6e-7 * np.linalg.norm(exact)


# One product, two and three factors, a prime, a prime factor below and above Bluestein's limit.
@pytest.mark.parametrize("size", [2, 15, 1024, 4096, 1009, 6 * 251, 4 * 263])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_at_any_length(kind, size, tmp_path):
    for length in (None, size + 3, size - 1):
        n, exact = transform(kind, (2, size, 3), length)
        (result,) = load_model(n.save(tmp_path / "net.onnx")).graph.evaluate(n.feeds).values()
        assert_accurate(result, exact)


@pytest.mark.parametrize(
    ("kind", "size"), [("onesided", 400), ("complex", 4096), ("to_real", 513), ("real", 10_007)]
)
@pytest.mark.quick_sample(2)
def test_kernels_are_as_accurate_as_a_float32_fft(kind, size, tmp_path):
    n, exact = transform(kind, (3, size))
    assert_accurate(*in_process.outputs(n.save(tmp_path / "net.onnx"), n.feeds), exact)


@pytest.mark.parametrize("size", [16_000, 65_537])
def test_the_weights_grow_with_the_length(size, tmp_path):
    n, _ = transform("complex", (size,), axis=0)
    nodes = load_model(n.save(tmp_path / "net.onnx")).graph.nodes
    assert sum(node.size for node in nodes if node.value is not None) < 64 * size


def spectrogram(n, x, length, step, window="constant", **attributes):
    hann = np.hanning(length).astype(np.float32)
    windows = {"constant": lambda: hann, "input": lambda: n.input(values=hann), "none": str}
    return n.returning(n.STFT(x, np.int64(step), windows[window](), np.int64(length), **attributes))


@pytest.mark.parametrize(
    ("length", "step", "window", "parts"),
    [
        (64, 16, "constant", 1),
        (32, 50, "none", 2),
        (64, 23, "input", 1),
        (1024, 441, "constant", 1),
        (512, 4000, "constant", 2),
    ],
)
def test_stft_matches_onnx_runtime(length, step, window, parts, tmp_path):
    n = Net()
    spectrogram(n, n.input(2, 3000, parts), length, step, window, onesided=int(parts == 1))
    signal, hann = n.feeds["x0"] @ [1, 1j][:parts], 1 if window == "none" else np.hanning(length)
    frames = np.lib.stride_tricks.sliding_window_view(signal, length, 1)[:, ::step]
    exact = (np.fft.rfft if parts == 1 else np.fft.fft)(frames * hann)
    (result,) = in_process.outputs(n.save(tmp_path / "net.onnx"), n.feeds)
    assert_accurate(result @ [1, 1j], exact)
    assert_same([result], n.expected())


@pytest.mark.parametrize(
    ("length", "mode"),
    [(64, "reflect"), *(pytest.param(1024, x, marks=pytest.mark.slow) for x in ("edge", "wrap"))],
)
def test_a_padded_signal_takes_a_range(length, mode, tmp_path):
    n, half = Net(opset=19), length // 2
    x = n.Pad(n.input("batch", "samples", name="x"), np.int64([0, half, 0, half]), mode=mode)
    path = spectrogram(n, x, length, 50).save(tmp_path / "net.onnx")
    built = tilewright.compile(path, tmp_path / "net.so", input_shapes="x:[1..2,600..2000]")
    with tilewright.load(built.library) as model:
        for shape in ((2, 2000), (1, 600), (2, 1249), (1, 1250)):
            feeds = {"x": n.rng.standard_normal(shape, np.float32)}
            assert_same(list(model.run(feeds).values()), onnxruntime_outputs(path, feeds))


@pytest.mark.parametrize(
    "settings", [(80, 400, 16_000, 0.0, 8000.0), (40, 512, 22_050, 60.0, 7600.0)]
)
def test_mel_filters_match_onnx_runtime(settings, tmp_path):
    n = Net()
    filters = n.MelWeightMatrix(*(np.int64(x) if isinstance(x, int) else x for x in settings))
    n.returning(n.Add(filters, n.input(1))).check(tmp_path, levels=[3])


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda n: n.DFT(n.input(1, 8, 3)), "does not hold real or complex numbers"),
        (lambda n: n.DFT(n.input(1, 8, 2), onesided=1), "no onesided spectrum"),
        (lambda n: n.DFT(n.input(1, 8, 1), axis=-1), "real and imaginary parts"),
        (lambda n: n.DFT(n.input(1, 8, 1), np.int64(0)), "its dft_length is 0"),
        (lambda n: n.DFT(n.input(1, 8, 1), np.int64(2**29)), "over the limit"),
        (lambda n: n.STFT(n.input(1, 8, 1), np.int64(0)), "its frame_step is 0"),
        (lambda n: n.STFT(n.input(1, 8, 1), np.int64(2), n.weights(9)), "do not fit a signal"),
    ],
)
def test_what_has_no_transform_is_refused(build, words, tmp_path):
    n = Net()
    with pytest.raises(InputError, match=words):
        load_model(n.returning(build(n)).save(tmp_path / "net.onnx"))


def tflite_spectrum(n, x, lengths):
    z = n.RFFT2D(x, lengths, dtype="complex64")
    return n.RESHAPE(z, [-1, lengths[1] // 2 + 1])


@pytest.mark.parametrize(("height", "lengths"), [(1, [1, 64]), (5, [4, 32]), (5, [8, 1024])])
@pytest.mark.parametrize("scale", [1, 1e30, 1e-30, 0])
def test_tflite_spectra_match_litert(height, lengths, scale, tmp_path):
    n = Lite()
    z = tflite_spectrum(n, n.input(values=scale * n.rng.normal(size=(2, height, 50))), lengths)
    n.agrees(tmp_path, *(part(z, dtype="float32") for part in (n.COMPLEX_ABS, n.REAL, n.IMAG)))


@pytest.mark.parametrize("use", [lambda n, z: z, lambda n, z: n.CAST(z, dtype="float32")])
def test_any_other_use_of_a_tflite_spectrum_is_refused(use, tmp_path):
    n = Lite()
    assert "complex64" in n.refusal(tmp_path, use(n, tflite_spectrum(n, n.input(1, 8), [1, 8])))


@pytest.mark.parametrize("mode", ["reflect", "edge"])
def test_a_long_signal_is_padded_without_a_table_of_its_size(mode, tmp_path):
    n = Net()
    x = n.input(2, 20_000)
    n.returning(*(n.Pad(x, np.int64([0, a, 0, b]), mode=mode) for a, b in ((200, 9), (-5, 30))))
    n.check(tmp_path, levels=[3])
    nodes = load_model(tmp_path / "net.onnx").graph.nodes
    assert max(node.size for node in nodes if node.value is not None) == 200
