"""A program for `tpu-trainer run`, which checks small programs, then runs them, and prints JSON."""

import json
import pathlib
import runpy
import sys

TF = "import tensorflow as tf\n"
BAD = "tf.contrib.rnn.NASCell(1)"
BUILD = f"def build():\n  {BAD}\n"
ESTIMATOR = "tf.estimator.Estimator(make(), 'model').train(lambda: tf.constant(1), steps=1)"
MODEL = f"def model_fn(features):\n  {BAD}\nmodel = tf.estimator.Estimator(model_fn, 'model')\n"
USAGE = "import sys\ndef usage(): sys.exit(0)\n"

# By the verdict that each should get: the main file, and any others by their paths.
PROGRAMS = {
    "will: at the top": (BAD,),
    "will: a name that is only read": ("cell = tf.contrib.rnn.NASCell",),
    "will: typos": ("tf.reduce_meen\ndef f():\n  tf.nn.rellu\n  tf.contrib.layers.layer_nrom()",),
    "will: an unknown argument": ("tf.nn.relu(1.0, colour=1)",),
    "will: a refused argument": ("tf.contrib.tpu.TPUConfig(experimental_feed_hook=4)",),
    "will: a private module": ("from tensorflow.python.gone import thing",),
    "will: after a conditional raise": (f"if not tf: raise ValueError\n{BAD}",),
    "will: app.run": (
        f"def main(_):\n  {BAD}\nif __name__ == '__main__': tf.compat.v1.app.run(argv=['x'])",
    ),
    "will: an imported function": ("import lib\nlib.build()", {"lib.py": BUILD}),
    "will: through a package": (
        "from pack import build as go\ngo()",
        {"pack/__init__.py": "from .inner import build", "pack/inner.py": BUILD},
    ),
    "will: a package with no __init__": ("import a.b.c\na.b.c.build()", {"a/b/c.py": BUILD}),
    "will: an inherited method": (
        "import base\nclass Model(base.Base):\n  def __init__(self): self.build()\nModel()",
        {"base.py": f"class Base:\n  def build(self): {BAD}"},
    ),
    "will: a built model_fn": (
        f"def make():\n  def model_fn(features):\n    {BAD}\n  return model_fn\n{ESTIMATOR}",
    ),
    "will: importing Python 2": ("import old", {"old.py": "print 'hello'"}),
    "will: train_and_evaluate": (
        f"{MODEL}e = tf.estimator\ndata = lambda: tf.constant(1)\n"
        "e.train_and_evaluate(model, e.TrainSpec(data, 1), e.EvalSpec(data))",
    ),
    "will: a subclass's instance": ("class Cell(tf.contrib.rnn.NASCell): pass\nCell(2)",),
    "will: ready only for Ctrl-C": (f"try: {BAD}\nexcept KeyboardInterrupt: pass",),
    "will: after a helper that fails": (f"def die(): exit(1)\nif not tf: die()\n{BAD}",),
    "may: an unused Estimator": (MODEL,),
    "may: an unused TrainSpec": (f"{BUILD}tf.estimator.TrainSpec(build)",),
    "may: after a helper that exits": (f"{USAGE}def parse(): usage()\nif tf: parse()\n{BAD}",),
    "may: after an imported exit": (f"from cli import usage as u\nu()\n{BAD}", {"cli.py": USAGE}),
    "may: after an import that exits": (f"import ends\n{BAD}", {"ends.py": f"{USAGE}usage()"}),
    "may: after app.run": (f"tf.compat.v1.app.run(lambda _: 0, ['x'])\n{BAD}",),
    "may: a shim": ("if not hasattr(tf, 'foo'): setattr(tf, 'foo', len)\ntf.foo([])",),
    "may: shims in a loop": ("for n in ['bar']: setattr(tf.nn, n, len)\ntf.nn.bar([])",),
    "may: a shim in __dict__": ("tf.nn.__dict__.update(baz=len)\ntf.nn.baz([])",),
    "may: another file's shim": ("import shim\ntf.nn.qux([])", {"shim.py": "tf.nn.qux = len"}),
    "may: a decorator that replaces": (f"def skip(f): return print\n@skip\n{BUILD}build()",),
    "may: replaced by global": (f"{BUILD}def f():\n  global build\n  build = int\nf()\nbuild()",),
    "may: a replaced method": (f"class A:\n  def f(self): {BAD}\na = A()\na.f = int\na.f()",),
    "may: a local's annotation": ("def f():\n  x: tf.Tenzor = 1\nf()",),
    "may: under assertRaises": (
        f"import unittest\nwith unittest.TestCase().assertRaises(AttributeError): {BAD}",
    ),
    "may: under its own context manager": (
        "import contextlib\n@contextlib.contextmanager\ndef quiet():\n  try: yield\n"
        f"  except Exception: pass\nwith quiet(): {BAD}",
    ),
    "may: a finally that returns": (f"def f():\n  try: {BAD}\n  finally: return\nf()",),
    "may: one of two imports": (
        "if tf: from math import sqrt as f\nelse: from tensorflow.contrib.rnn import NASCell as f"
        "\nf(1)",
    ),
    "may: from a star import": ("from tensorflow.contrib.rnn import *\nif not tf: NASCell(2)",),
    "fine: a star import": ("from tensorflow.contrib.rnn import *\nn = len([])\nGRUCell(n + 1)",),
    "fine: a subclass's keywords": (
        "class C(tf.Module):\n  def __init__(self, colour): pass\nC(colour=1)",
    ),
    "fine: a subclass that replaces a refusal": (
        "class C(tf.contrib.cloud.BigtableClient):\n  def __init__(self): pass\nC()",
    ),
    "fine: a fused LSTM on a list": (
        "cell = tf.contrib.rnn.LSTMBlockFusedCell(2)\n"
        "outputs, _ = cell([tf.ones([4, 5])] * 3, dtype=tf.float32)\n"
        "assert [each.shape.as_list() for each in outputs] == [[4, 2]] * 3",
    ),
    "may: a typo that leaves its module as it was": (
        "def f(): tf.compat.v1.app.runn()\ntf.compat.v1.app.flags",
    ),
    "may: under a flag": (f"if not tf: {BAD}",),
    "may: never called": (BUILD,),
    "may: after a return": (f"def f():\n  if tf: return\n  {BAD}\nf()",),
    "may: a generator": (f"def f():\n  yield {BAD}\nf()",),
    "may: a name that is bound again": (f"{BUILD}build = print\nbuild()",),
    "may: an overridden method": (
        f"class A:\n  def __init__(self): self.f()\n  def f(self): {BAD}\n"
        "class B(A):\n  def f(self): pass\nB()",
    ),
    "may: given to another function": (f"{BUILD}def run(f): pass\nrun(build)",),
    "may: only imported": ("from tensorflow.contrib.quantize.python import graph_matcher",),
    "may: a base class": ("class Cell(tf.contrib.rnn.GridLSTMCell): pass",),
    "may: read by an import": ("import alias", {"alias.py": "Cell = tf.contrib.rnn.NASCell"}),
    "may: another file's main": ("import tool", {"tool.py": f"if __name__ == '__main__': {BAD}"}),
    "may: imported under a flag": ("if not tf: import older", {"older.py": "print 'hello'"}),
    "may: an argument's value": ("n = None\ntf.contrib.tpu.TPUConfig(experimental_feed_hook=n)",),
    "fine: handled": (f"try: {BAD}\nexcept AttributeError: pass",),
    "fine: a file that nothing imports": ("tf.contrib.crf.crf_decode", {"unused.py": BAD}),
    "fine: the program's own patch": ("tf.nn.mine = len\ntf.nn.mine([])",),
}


def write(folder, files):
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(TF + source)


def error_of(script):
    sys.path.insert(0, str(script.parent))
    module = sys.modules["__main__"]
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as error:
        return error.code
    except Exception as error:
        return repr(error)
    finally:
        sys.modules["__main__"] = module
        del sys.path[0]


def main():
    from tpu_trainer.legacy import source_check

    outcomes = {}
    for index, (name, (source, *others)) in enumerate(PROGRAMS.items()):
        folder = pathlib.Path(str(index)).absolute()
        write(folder, dict(*others, **{"main.py": source}))
        report = source_check.check([str(folder / "main.py")], 1)
        outcomes[name] = {"summary": report.summary(), "lines": list(map(str, report.findings))}
    for index, outcome in enumerate(outcomes.values()):
        outcome["error"] = error_of(pathlib.Path(str(index), "main.py").absolute())

    folder = pathlib.Path("folder")
    scripts = {"bad.py": "import net, absent_one\nnet.build()", "good.py": "import net\nprint()"}
    write(folder, scripts | {"net.py": BUILD, "net_test.py": "print()", "notes.py": "print 'old'"})
    outcomes["folders"] = [source_check.check(["folder"], None).summary()]
    (folder / "good.py").unlink()
    outcomes["folders"].append(source_check.check(["folder"], None).summary())
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()
