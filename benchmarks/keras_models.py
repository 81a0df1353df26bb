"""Trains a small workload or a recipe's network as one would with Keras, and prints its timings.

keras_models.py mlp|cnn|resnet|transformer|RECIPE
"""

import sys
import time

import keras
import tensorflow as tf
import workloads
from keras import layers
from recipe_models import WORKLOADS as RECIPES


def mlp(x):
    return layers.Dense(10)(layers.Dense(128, "relu")(layers.Flatten()(x)))


def cnn(x):
    for filters in (32, 64):
        for padding in ("same", "valid"):
            x = layers.Conv2D(filters, 3, padding=padding, activation="relu")(x)
        x = layers.Dropout(0.25)(layers.MaxPooling2D()(x))
    return layers.Dense(10)(layers.Dropout(0.5)(layers.Dense(64, "relu")(layers.Flatten()(x))))


def resnet(x):
    def unit(x, filters, stride):
        return layers.Conv2D(filters, 3, stride, "same")(
            layers.ReLU()(layers.BatchNormalization()(x))
        )

    x = layers.Conv2D(16, 3, padding="same")(x)
    for filters, first_stride in ((16, 1), (32, 2), (64, 2)):
        for stride in (first_stride, 1, 1):
            shortcut = x if stride == 1 else layers.Conv2D(filters, 3, stride, "same")(x)
            x = shortcut + unit(unit(x, filters, stride), filters, 1)
    return layers.Dense(10)(layers.GlobalAveragePooling2D()(x))


def transformer(x):
    h = layers.Dense(128)(layers.Reshape((64, -1))(x))
    for _ in range(2):
        attended = layers.MultiHeadAttention(2, 64, dropout=0.1)(h, h)
        h = layers.LayerNormalization()(h + layers.Dropout(0.1)(attended))
        wide = keras.ops.gelu(layers.Dense(512)(h), approximate=True)
        h = layers.LayerNormalization()(h + layers.Dropout(0.1)(layers.Dense(128)(wide)))
    return layers.Dense(10)(h[:, 0])


def model_of(name, shape):
    if name in workloads.SMALL:
        inputs = keras.Input(shape)
        return keras.Model(inputs, globals()[name](inputs)), keras.optimizers.SGD(0.001, 0.9)
    untrained = {"weights": None, "classes": 10, "classifier_activation": None}
    if name == "resnet50-transfer":
        model = keras.applications.ResNet50(input_shape=shape, **untrained)
        for layer in model.layers:  # As the recipe does, it keeps batch norm's statistics.
            layer.trainable = not isinstance(layer, layers.BatchNormalization)
        return model, keras.optimizers.SGD(0.001, 0.9)
    if name == "xception-cassava":
        return keras.applications.Xception(
            input_shape=shape, **untrained
        ), keras.optimizers.Adamax()
    from tpu_trainer.models import cifar_cnn
    from tpu_trainer.models.revnet.network import ARCHITECTURES, RevNet

    if name == "cifar-cnn":
        return cifar_cnn.network(10), keras.optimizers.RMSprop()
    return RevNet(ARCHITECTURES[name], 10), keras.optimizers.SGD(0.001, 0.9)


def main(name):
    if name in RECIPES:
        size, steps, _ = RECIPES[name]
        workload = workloads.Workload(32, steps, workloads.images((size, size, 3), 10))
    else:
        workload = workloads.SMALL[name]
    features, labels = workload.examples()
    rows = tf.data.Dataset.from_tensor_slices((features["image"], labels))
    rows = rows.batch(workload.batch, drop_remainder=True).repeat()
    started, ends = time.time(), []
    model, optimizer = model_of(name, features["image"].shape[1:])
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: ends.append(time.time())
    )
    model.fit(rows, steps_per_epoch=workload.steps, verbose=0, callbacks=[clock])
    workloads.report(started, ends)


if __name__ == "__main__":
    main(sys.argv[1])
