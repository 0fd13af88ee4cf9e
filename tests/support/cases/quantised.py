"""ONNX models as ONNX Runtime's quantiser writes them."""

from onnxruntime import quantization

from support.nets import Net


def classifier():
    n = Net()
    x = n.Relu(n.Conv(n.input(1, 3, 20, 20), n.weights(16, 3, 3, 3), n.weights(16), pads=[1] * 4))
    y = n.Conv(x, n.weights(16, 1, 3, 3), n.weights(16), pads=[1] * 4, group=16)
    x = n.MaxPool(n.Add(n.Conv(n.Relu(y), n.weights(16, 16, 1, 1)), x), kernel_shape=[2, 2])
    x = n.Concat(n.Sigmoid(x), n.Mul(n.LeakyRelu(x), x), axis=1)
    x = n.ConvTranspose(
        n.AveragePool(x, kernel_shape=[3, 3]), n.weights(32, 8, 2, 2), strides=[2, 2]
    )
    x = n.Gemm(n.Flatten(n.GlobalAveragePool(x)), n.weights(12, 8), n.weights(12), transB=1)
    return n.returning(n.MatMul(x, n.weights(12, 10)))


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self._feeds = iter([feeds])

    def get_next(self):
        return next(self._feeds, None)


def quantised(net, folder, **options):
    source, path = net.save(folder / "float.onnx"), folder / "codes.onnx"
    quantization.quantize_static(source, path, Calibration(net.feeds), **options)
    return path
