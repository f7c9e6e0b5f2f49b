"""Small models, made on the spot."""

import flatbuffers
import onnx.parser


def onnx_model(graph):
    header = '<ir_version: 8, opset_import: ["" : 17]>'
    return onnx.parser.parse_model(header + graph).SerializeToString()


DOUBLE = onnx_model("double (float[2, 3] x) => (float[2, 3] y) { y = Add(x, x) }")

SUM_AND_PRODUCT = onnx_model("""
    both (float[rows, 3] a, float[rows, 3] b) => (float[rows, 3] sum, float[rows, 3] product) {
        sum = Add(a, b)
        product = Mul(a, b)
    }""")


def running_total():
    """A TFLite RNN of one unit, whose state adds up its inputs."""
    builder = flatbuffers.Builder()

    def table(offsets=None, ints=None, flags=None):
        builder.StartObject(8)
        for slot, offset in (offsets or {}).items():
            builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        for slot, value in (ints or {}).items():
            builder.PrependInt32Slot(slot, value, 0)
        for slot, value in (flags or {}).items():
            builder.PrependUint8Slot(slot, value, 0)
        return builder.EndObject()

    def vector(items, prepend=builder.PrependUOffsetTRelative):
        builder.StartVector(4, len(items), 4)
        for item in reversed(items):
            prepend(item)
        return builder.EndVector()

    def ints(*items):
        return vector(items, builder.PrependInt32)

    def tensor(name, dims, buffer=0, variable=0):
        return table({0: ints(*dims), 3: builder.CreateString(name)}, {2: buffer}, {5: variable})

    tensors = [
        tensor("x", [1, 1]),
        tensor("one", [1, 1], buffer=1),
        tensor("bias", [1], buffer=2),
        tensor("state", [1, 1], variable=1),
        tensor("total", [1, 1]),
    ]
    rnn, one, zero = 24, b"\0\0\x80\x3f", b"\0\0\0\0"
    operator = table({1: ints(0, 1, 1, 2, 3), 2: ints(4)})
    graph = table({0: vector(tensors), 1: ints(0), 2: ints(4), 3: vector([operator])})
    buffers = [table(), *(table({0: builder.CreateByteVector(data)}) for data in (one, zero))]
    code = table(ints={3: rnn}, flags={0: rnn})
    builder.Finish(
        table({1: vector([code]), 2: vector([graph]), 4: vector(buffers)}, {0: 3}), b"TFL3"
    )
    return bytes(builder.Output())
