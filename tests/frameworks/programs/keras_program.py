"""Fits a model, and prints its weights. With `--stop`, it is killed in its third epoch."""

import os
import signal
import sys

import grain
from records import Points


def pair(point):
    return point["x"], point["y"]


def stop(epoch, _):
    if epoch == 2 and "--stop" in sys.argv:
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    rows = grain.MapDataset.source(Points()).shuffle(seed=0).map(pair).to_iter_dataset()
    data = rows.batch(8).mp_prefetch(grain.MultiprocessingOptions(num_workers=1))
    if "--wrap" in sys.argv:
        from resilient_loader import ResilientLoader

        data = ResilientLoader(data)
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    backup = keras.callbacks.BackupAndRestore("backup")
    callbacks = [backup, keras.callbacks.LambdaCallback(on_epoch_begin=stop)]
    fitted = model.fit(data, epochs=3, verbose=0, shuffle=False, callbacks=callbacks)
    print("epochs", fitted.epoch)
    print("weights", [weight.tobytes().hex() for weight in model.get_weights()])
