"""`Estimator`: validates each call's arguments, and hands the work to `running`."""

import contextlib
import copy
import dataclasses
import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, Self

import tensorflow as tf

from tpu_trainer import checkpoints, devices
from tpu_trainer.bootstrap import options
from tpu_trainer.checkpoints import bundle
from tpu_trainer.common import batch_writer, forks, log, signals, storage
from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger
from tpu_trainer.devices import Workers, joined, session_config
from tpu_trainer.engine import Workspace
from tpu_trainer.estimator.export_methods import ExportMethods
from tpu_trainer.estimator.graph.model_fn import Model, check_model_fn
from tpu_trainer.estimator.graph.replication import InputMode, Replication
from tpu_trainer.estimator.modes import ModeKeys
from tpu_trainer.estimator.predictor import Predictor
from tpu_trainer.estimator.run_config import BaseRunConfig
from tpu_trainer.estimator.running import evaluation, multi_worker, prediction, saved_model
from tpu_trainer.estimator.running.checkpointer import Listener, checked_listeners
from tpu_trainer.estimator.running.events import EventWriter
from tpu_trainer.estimator.running.serving import ServingGraph
from tpu_trainer.estimator.running.training import Stages, Training
from tpu_trainer.estimator.specs import Hook, TPUEstimatorSpec, checked_hooks
from tpu_trainer.estimator.warm_start import WarmStartSettings, warm_start_settings

Path = str | os.PathLike[str]
InputFn = Callable[..., Any]

_EXPORT = "export"
_OF_THIS_PROCESS = ("lease", "_workers", "_placements", "_idle_workspaces", "_event_writers")


class Estimator(ExportMethods):
    """Trains, evaluates, predicts with and exports the model that a `model_fn` builds.

    Every call traces `input_fn` and `model_fn` in a new graph, and starts from the latest
    checkpoint in `model_dir`. So the estimator itself holds no weights, and can be copied or
    pickled. It runs one replica on the first GPU, or else the CPU, unless the config has a
    `train_distribute` or `TF_CONFIG` names several workers.

    Args:
        model_fn: Builds the model, and returns an `EstimatorSpec`. It takes `features`, and any of
            `labels`, `mode`, `params` and `config`, by those names.
        model_dir: The folder for checkpoints and TensorBoard events, local or `gs://`. By default
            the config's, or else a new temporary folder.
        config: A `BaseRunConfig` or a `RunConfig`.
        params: Hyperparameters, usually a dictionary. Each call of `model_fn` and `input_fn` gets
            its own deep copy.
        warm_start_from: Initial weights, used only while `model_dir` has no checkpoint: the path of
            a checkpoint, a `model_dir` or a SavedModel, or `WarmStartSettings`.

    Raises:
        UsageError: If `model_fn` has other arguments than those above, or if `model_dir` differs
            from the config's.

    Example:
        def input_fn():
            x = np.random.rand(256, 4).astype("float32")
            rows = tf.data.Dataset.from_tensor_slices(({"x": x}, x.sum(1, keepdims=True)))
            return rows.batch(32)

        def model_fn(features, labels, mode):
            y = keras.layers.Dense(1)(features["x"])
            if mode == ModeKeys.PREDICT:
                return EstimatorSpec(mode, predictions={"y": y})
            loss = tf.reduce_mean(tf.square(y - labels))
            optimizer = tf.compat.v1.train.GradientDescentOptimizer(0.1)
            train_op = optimizer.minimize(loss, tf.compat.v1.train.get_global_step())
            return EstimatorSpec(mode, loss=loss, train_op=train_op)

        estimator = Estimator(model_fn, model_dir="runs/sum")
        print(estimator.train(input_fn).evaluate(input_fn))
    """

    def __init__(
        self,
        model_fn: Callable[..., Any],
        model_dir: Path | None = None,
        config: BaseRunConfig | None = None,
        params: Any = None,
        warm_start_from: Any = None,
    ) -> None:
        if config is not None and not isinstance(config, BaseRunConfig):
            raise UsageError(f"config must be a RunConfig; received {config!r}.")
        check_model_fn(model_fn, params)
        log.print_lines_once()
        config = config or BaseRunConfig()
        session_config.configure_gpus(config.session_config)
        self._workers = joined()
        self._model_dir = _choose_model_dir(model_dir, config.model_dir)
        self._model = Model(
            model_fn,
            {} if params is None else copy.deepcopy(params),
            config.replace(model_dir=self._model_dir),
            warm_start_settings(warm_start_from),
        )
        # Subclasses read these.
        self._model_fn, self._params, self._config = (
            model_fn,
            self._model.params,
            self._model.config,
        )
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.lease = checkpoints.Lease(self._model_dir, "trainer")
        self._placements: dict[str, devices.Placement] = {}
        self._idle_workspaces: dict[str, Workspace] = {}
        self._event_writers: dict[str, EventWriter] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy keeps no devices, lease or compiled code. It continues from `model_dir`."""
        return {name: value for name, value in vars(self).items() if name not in _OF_THIS_PROCESS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._workers = joined()
        self._start_afresh()

    @property
    def model_dir(self) -> str:
        """The folder that holds the checkpoints and events."""
        return self._model_dir

    @property
    def config(self) -> Any:
        """A copy of the config, with `model_dir` filled in."""
        return self._model.config.replace()

    @property
    def params(self) -> Any:
        """A deep copy of `params`."""
        return copy.deepcopy(self._model.params)

    @property
    def warm_start_settings(self) -> WarmStartSettings | None:
        """`warm_start_from` as `WarmStartSettings`, or None."""
        return self._model.warm_start

    @property
    def model_fn(self) -> Callable[..., Any]:
        """`model_fn` with `params` bound, for building one estimator on another.

        It takes `(features, labels, mode, config)`, and returns an `EstimatorSpec`.
        """

        def bound(features: Any, labels: Any, mode: str, config: BaseRunConfig | None) -> Any:
            spec = self._model.call_model_fn(features, labels, mode, self._export_params())
            return spec.as_estimator_spec() if isinstance(spec, TPUEstimatorSpec) else spec

        return bound

    @property
    def workers(self) -> Workers:
        """The processes that train together, with their `count` and this one's `index`."""
        return self._workers

    def holding_model_dir(self) -> contextlib.AbstractContextManager[None]:
        """A context manager that locks `model_dir` against other trainers.

        `train` takes this lock itself. Use it to keep the lock between several calls.
        """
        return multi_worker.holding(self._workers, self.lease, self._model_dir)

    def without_local_tpu(self) -> Self:
        """Returns an estimator like this one that leaves the machine's TPU to another process."""
        return self

    def latest_checkpoint(self) -> str | None:
        """Returns the prefix of the newest intact checkpoint, or None if there is none.

        Unlike `tf.train.latest_checkpoint`, it skips damaged checkpoints, and raises an error if
        they are all damaged or if Cloud Storage fails.
        """
        return checkpoints.latest_checkpoint(self._model_dir)

    def eval_dir(self, name: str | None = None) -> str:
        """Returns the folder to which `evaluate` writes its TensorBoard events.

        Args:
            name: The `name` passed to `evaluate`. The folder is `eval_<name>`, or `eval` without
                one.
        """
        return os.path.join(self._model_dir, f"eval_{name}" if name else "eval")

    def get_variable_names(self) -> list[str]:
        """Returns the names of the variables in the latest checkpoint.

        Raises:
            UsageError: If there is no checkpoint.
        """
        with bundle.readable(self._required_checkpoint()) as source:
            return [name for name, _ in tf.train.list_variables(source)]

    def get_variable_value(self, name: str) -> Any:
        """Returns a variable's value in the latest checkpoint, as a NumPy array or scalar.

        Args:
            name: One of `get_variable_names()`.

        Raises:
            UsageError: If there is no checkpoint.
        """
        with bundle.readable(self._required_checkpoint()) as source:
            return tf.train.load_variable(source, name)

    def train(
        self,
        input_fn: InputFn,
        hooks: Iterable[Hook] | None = None,
        steps: int | None = None,
        max_steps: int | None = None,
        saving_listeners: Iterable[Listener] | None = None,
    ) -> Self:
        """Trains from the latest checkpoint, or from scratch if there is none.

        Training stops at the step limit, when the input ends, or when a hook asks. Checkpoints are
        written at the start of a new run, at the config's interval, at the end, and on SIGTERM or
        Ctrl-C. After an interruption, the next call also restores the input's position.

        Args:
            input_fn: Returns a `tf.data.Dataset` of `(features, labels)` batches, or such a pair of
                tensors. It may take `params`, `mode`, `config` and `input_context`, by those names.
            hooks: `tf.compat.v1.train.SessionRunHook`s to call during training.
            steps: How many more steps to train, whatever the global step is.
            max_steps: The global step at which to stop. If the checkpoint has already reached it,
                nothing happens, so prefer this to `steps` in a job that may restart.
            saving_listeners: `tf.compat.v1.train.CheckpointSaverListener`s to call around each
                save.

        Returns:
            This estimator, so that calls can be chained.

        Raises:
            UsageError: If both `steps` and `max_steps` are set, the input is empty, `train_op` does
                not advance the global step, or another process is training in `model_dir`.
            NanLossDuringTrainingError: If the loss becomes NaN, or a weight NaN or infinite. No
                checkpoint is written with those values.
            SystemExit: After SIGTERM or Ctrl-C, once the current step has been saved.
        """
        return self._train(input_fn, hooks, steps, max_steps, saving_listeners)

    def _train(
        self,
        input_fn: InputFn,
        hooks: Iterable[Hook] | None,
        steps: int | None,
        max_steps: int | None,
        saving_listeners: Iterable[Listener] | None,
        stages: Stages | None = None,
    ) -> Self:
        if steps is not None and max_steps is not None:
            raise UsageError(
                f"Only one of steps and max_steps may be set; received {steps} and {max_steps}."
            )
        steps, max_steps = _step_count("steps", steps), _step_count("max_steps", max_steps)
        self._dry_run(ModeKeys.TRAIN, input_fn)
        if sidecar := options.current().sidecar:
            sidecar.skip_training()
            return self
        multi_worker.check_may_train(self._model.config, self._workers)
        if max_steps is not None and max_steps <= self._workers.broadcast_from_chief(
            lambda: checkpoints.latest_global_step(self._model_dir)
        ):
            logger.info("Not training: %s has already reached step %d.", self._model_dir, max_steps)
            return self
        listeners = checked_listeners(saving_listeners)
        replication = self._replication(ModeKeys.TRAIN, input_fn)
        _warn_of_other_shards(replication)
        hooks = checked_hooks(hooks)
        with signals.catching(), self.holding_model_dir():
            checkpoint = multi_worker.recover(self._workers, self._model_dir)
            training = Training(
                self._model, self.lease, checkpoint, input_fn, replication, hooks, listeners, stages
            )
            with self._workspace(ModeKeys.TRAIN, replication.placement) as workspace:
                training.run(workspace, self._events(self._model_dir), steps, max_steps)
        return self

    def evaluate(
        self,
        input_fn: InputFn,
        steps: int | None = None,
        hooks: Iterable[Hook] | None = None,
        checkpoint_path: Path | None = None,
        name: str | None = None,
    ) -> dict[str, Any]:
        """Computes the loss and the metrics of a checkpoint, and writes them to TensorBoard.

        If there is no checkpoint, it evaluates the initial weights and logs a warning.

        Args:
            input_fn: As for `train`.
            steps: How many batches to evaluate. None means until the input ends, so it must be
                finite.
            hooks: `SessionRunHook`s to call during evaluation.
            checkpoint_path: The prefix of the checkpoint to evaluate. By default the latest.
            name: Tells evaluations on different data apart. Each name gets its own `eval_dir`.

        Returns:
            A dictionary with each of the spec's metrics, `loss` (the mean of the batches' losses),
            and the checkpoint's `global_step`.

        Raises:
            UsageError: If the input is empty, or a metric is named `loss` or `global_step`.
        """
        steps = _step_count("steps", steps)
        self._dry_run(ModeKeys.EVAL, input_fn)
        if (sidecar := options.current().sidecar) and not sidecar.has_started:
            return dict(sidecar.evaluate(self, input_fn, steps, hooks, checkpoint_path, name))
        replication = self._replication(ModeKeys.EVAL, input_fn)
        if steps and (strategy := self._model.config.eval_distribute) and not replication.use_tpu:
            # Under the original, each device took a batch at each step.
            steps *= len(strategy.extended.worker_devices)
        return self._evaluate(input_fn, replication, steps, hooks, checkpoint_path, name)

    def evaluate_together(self, input_fn: InputFn, name: str | None = None) -> dict[str, Any]:
        """Evaluates the latest checkpoint on all workers at once. Every worker must call it.

        Each worker scores its own shard, and the metrics' totals are all-reduced.

        Args:
            input_fn: Selects its shard through `params["context"]`. If it does not, every worker
                scores all of the data.
            name: As for `evaluate`.

        Returns:
            As `evaluate`, on every worker.

        Raises:
            UnsupportedError: If a metric's state is not a sum, as a total or a count is.
        """
        replication = dataclasses.replace(
            self._replication(ModeKeys.EVAL, input_fn), readers=self._workers
        )
        results = self._evaluate(input_fn, replication, None, None, None, name)
        self._workers.last_barrier()
        return results

    def _evaluate(
        self,
        input_fn: InputFn,
        replication: Replication,
        steps: int | None,
        hooks: Iterable[Hook] | None,
        checkpoint_path: Path | None,
        name: str | None,
    ) -> dict[str, Any]:
        checkpoint = self._checkpoint_to_use(checkpoint_path)
        with (
            batch_writer.flushing(),
            self._workspace(ModeKeys.EVAL, replication.placement) as workspace,
        ):
            results = evaluation.evaluate(
                self._model,
                input_fn,
                replication,
                workspace,
                checked_hooks(hooks),
                checkpoint,
                steps,
            )
            metrics = {key: value for key, value in results.items() if key != "global_step"}
            events = self._events(self.eval_dir(name))
            events.write(int(results["global_step"]), metrics)
            if checkpoint:
                events.write_text(int(results["global_step"]), "checkpoint_path", checkpoint)
        shown = ", ".join(
            f"{key} = {value!s}" for key, value in metrics.items() if not isinstance(value, bytes)
        )
        logger.info("Evaluated step %d: %s", results["global_step"], shown)
        options.current().metrics_listener(
            {
                f"{name}_{k}" if name else k: v
                for k, v in results.items()
                if not isinstance(v, bytes)
            }
        )
        return results

    def predict(
        self,
        input_fn: InputFn,
        predict_keys: Collection[str] | None = None,
        hooks: Iterable[Hook] | None = None,
        checkpoint_path: Path | None = None,
        yield_single_examples: bool = True,
    ) -> Iterator[Any]:
        """Yields the model's predictions, in the order of the input.

        This is a generator: nothing runs until the first prediction is requested. If there is no
        checkpoint, it uses the initial weights and logs a warning.

        Args:
            input_fn: As for `train`. Labels are ignored.
            predict_keys: Which entries of the spec's `predictions` dictionary to compute. By
                default all.
            hooks: `SessionRunHook`s to call during prediction.
            checkpoint_path: The prefix of the checkpoint to use. By default the latest.
            yield_single_examples: Whether to split each batch into examples. Pass False if some
                prediction has no batch dimension.

        Yields:
            NumPy values in the structure of the spec's `predictions`, for one example or one batch.

        Raises:
            UsageError: If `predict_keys` matches nothing, or predictions that are to be split
                differ in their first dimension.

        Example:
            for prediction in estimator.predict(input_fn):
                print(prediction["y"])
        """
        self._dry_run(ModeKeys.PREDICT, input_fn)
        replication = self._replication(ModeKeys.PREDICT, input_fn)
        checkpoint = self._checkpoint_to_use(checkpoint_path)
        with self._workspace(ModeKeys.PREDICT, replication.placement) as workspace:
            batches = prediction.predict_batches(
                self._model,
                input_fn,
                replication,
                workspace,
                checked_hooks(hooks),
                checkpoint,
                predict_keys,
            )
            with contextlib.closing(batches):
                for batch in batches:
                    yield from (
                        prediction.single_examples(batch) if yield_single_examples else [batch]
                    )

    def predictor(
        self,
        serving_input_receiver_fn: Callable[[], Any],
        predict_keys: Collection[str] | None = None,
        checkpoint_path: Path | None = None,
    ) -> Predictor:
        """Builds and loads the model once, for a caller that cannot wait for `predict`.

        `model_fn` is called as for an export, and runs on the first GPU or else the CPU. Its
        `prediction_hooks` get only `begin`, and `after_create_session` for each checkpoint.

        Args:
            serving_input_receiver_fn: As for `export_saved_model`.
            predict_keys: As for `predict`.
            checkpoint_path: The prefix of the checkpoint to load. By default the latest, or else
                that of `warm_start_from`. Without one, `model_to_estimator`'s estimator uses the
                Keras model's weights.

        Returns:
            A `Predictor`.

        Raises:
            UsageError: If there is no checkpoint, or `predict_keys` matches nothing.
        """
        graph = ServingGraph(
            self._model,
            self._export_params(),
            serving_input_receiver_fn,
            predict_keys,
            self._one_device(),
            os.fsdecode(checkpoint_path) if checkpoint_path else self._checkpoint_to_export(),
        )
        return Predictor(graph, self._checkpoint_to_export)

    def _export(self, request: saved_model.Request) -> bytes:
        # Other workers export too, since the program may read the result.
        if not self._workers.is_chief:
            request = request._replace(folder=tempfile.mkdtemp(prefix="tpu-trainer-export-"))
        request = request._replace(checkpoint=request.checkpoint or self._checkpoint_to_export())
        with self._workspace(_EXPORT, self._one_device()) as workspace:
            return saved_model.export(self._model, self._export_params(), request, workspace)

    def _dry_run(self, mode: str, input_fn: InputFn) -> None:
        """Under a preflight, hands the call over and does not return."""
        if options.current().dry_run:
            raise UsageError(
                "A preflight needs a TPUEstimator with use_tpu=True, since the program may build "
                "another model otherwise. Pass the program's own flag for it, often --use_tpu."
            )

    def _replication(self, mode: str, input_fn: InputFn) -> Replication:
        strategy = self._model.config.train_distribute
        if mode != ModeKeys.TRAIN:
            return Replication(self._one_device())

        def find() -> devices.Placement:
            own = self._one_device() if strategy is None else devices.from_strategy(strategy)
            return dataclasses.replace(own, workers=self._workers)

        placement = self._placement("train_distribute", find)
        is_spread = placement.replicas > 1 or placement.is_tpu
        return Replication(
            placement, InputMode.IN_TURN if is_spread else InputMode.WHOLE, readers=self._workers
        )

    def _export_params(self) -> dict[str, Any]:
        return {}

    def _one_device(self) -> devices.Placement:
        return self._placement("one device", devices.best_local_device)

    def _placement(self, purpose: str, find: Callable[[], devices.Placement]) -> devices.Placement:
        forks.check_tensorflow_can_run()
        if purpose not in self._placements:
            self._placements[purpose] = find()
        return self._placements[purpose]

    @contextlib.contextmanager
    def _workspace(self, mode: str, placement: devices.Placement) -> Iterator[Workspace]:
        """Reuses the last call's workspace. A nested call, such as a hook's, gets a new one."""
        workspace = self._idle_workspaces.pop(mode, None) or Workspace(placement)
        yield workspace
        self._idle_workspaces[mode] = workspace

    def _events(self, folder: str) -> EventWriter:
        if folder not in self._event_writers:
            self._event_writers[folder] = EventWriter(folder)
        return self._event_writers[folder]

    def _checkpoint_to_use(self, given: Path | None) -> str | None:
        return os.fsdecode(given) if given else self.latest_checkpoint()

    def _required_checkpoint(self) -> str:
        checkpoint = self.latest_checkpoint()
        if checkpoint is None:
            raise UsageError(
                f"Could not find a trained model in {self._model_dir}. Call train first."
            )
        return checkpoint

    def _checkpoint_to_export(self) -> str | None:
        """None would mean the initial weights."""
        found, warm_start = self.latest_checkpoint(), self._model.warm_start
        if found is None and warm_start:
            source = os.fsdecode(warm_start.ckpt_to_initialize_from)
            found = checkpoints.latest_checkpoint(source) if storage.is_folder(source) else source
        return found or self._required_checkpoint()


def _choose_model_dir(given: Path | None, in_config: str | None) -> str:
    folder = os.fspath(given) if given else in_config
    if in_config is not None and folder != in_config:
        raise UsageError(
            f"model_dir is {folder!r} here but {in_config!r} in the config. Set one of them."
        )
    if folder is None:
        folder = tempfile.mkdtemp(prefix="tpu-trainer-")
        logger.warning("No model_dir was given; using the temporary folder %s", folder)
    checkpoints.check_model_dir(folder)
    return folder


def _warn_of_other_shards(replication: Replication) -> None:
    wanted = options.current().num_shards
    if wanted not in (None, replication.replicas):
        logger.warning(
            "Training on %d replica(s), not %d: --num_shards is only for a TPUEstimator with "
            "use_tpu=True whose TPUConfig sets none. Use the program's own flags.",
            *(replication.replicas, wanted),
        )


def _step_count(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if not value > 0:
        raise UsageError(f"{name} must be positive, or None; received {value}.")
    # Programs often compute this by division, and the original rounded a fraction up.
    return int(-(-value // 1))
