"""Writes the models in this folder. Run it here with `mxnet` or `tf2onnx`, in a Python that has it.

MXNet 1.9.1 and tf2onnx 1.17 with tf-keras 2.22 wrote the present files. onnxruntime computes their
outputs in the tests.
"""

import sys
import tempfile


def with_mxnet():
    import mxnet as mx
    from mxnet.gluon import nn, rnn

    net = nn.HybridSequential()
    lstm = rnn.LSTM(4, bidirectional=True, input_size=3)
    swap = nn.HybridLambda(lambda F, x: F.transpose(x, (1, 0, 2)))
    net.add(nn.Embedding(7, 3), swap, lstm, swap, nn.Dense(2, flatten=False))
    net.initialize()
    net.hybridize()
    net(mx.nd.zeros((2, 4)))
    for parameter in net.collect_params().values():
        parameter.set_data(mx.nd.random.uniform(-1, 1, parameter.shape))
    with tempfile.TemporaryDirectory() as folder:
        net.export(f"{folder}/net")
        files = f"{folder}/net-symbol.json", f"{folder}/net-0000.params"
        mx.onnx.export_model(*files, [(2, 4)], "float32", "mxnet_bilstm.onnx")


def with_tf2onnx():
    import tensorflow as tf
    import tf2onnx
    import tf_keras as keras

    layers, bias = keras.layers, {"bias_initializer": "random_normal"}
    bilstm = layers.Bidirectional(layers.LSTM(4, return_sequences=True, **bias))
    for name, recurrent in (("bilstm", bilstm), ("loop", layers.SimpleRNN(4))):
        net = keras.Sequential([layers.Embedding(7, 3), recurrent, layers.Dense(2, **bias)])
        function, path = tf.function(net), f"tf2onnx_{name}.onnx"
        tf2onnx.convert.from_function(function, [tf.TensorSpec((None, None))], output_path=path)


{"mxnet": with_mxnet, "tf2onnx": with_tf2onnx}[sys.argv[1]]()
