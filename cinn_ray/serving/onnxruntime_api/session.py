"""`cinn_ray.InferenceSession`, for code that was written for onnxruntime's."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cinn_ray.dtypes import Array
from cinn_ray.errors import InputError, UsageError, suggest
from cinn_ray.errors.quoting import warn
from cinn_ray.frontends.source import ModelSource
from cinn_ray.serving.loader import load
from cinn_ray.serving.onnxruntime_api.added_weights import refuse_added_weights
from cinn_ray.serving.onnxruntime_api.io_binding import IOBinding, as_ort_values, is_ort_value
from cinn_ray.serving.onnxruntime_api.metadata import ModelMetadata, NodeArg, describe
from cinn_ray.serving.onnxruntime_api.providers import ProviderOptions, Providers, choose_target, providers_of
from cinn_ray.serving.pickling import Serialized
from cinn_ray.storage.connection import Location

# onnxruntime has these methods, which make no sense here. Each has what to do instead.
_UNSUPPORTED = {
    **dict.fromkeys(("end_profiling", "get_profiling_start_time_ns"), "Use session.model.profile(feeds)."),
    **dict.fromkeys(("get_tuning_results", "set_tuning_results"), "Tuning results are in the kernel database."),
    **dict.fromkeys(("run_with_ortvaluevector", "create_ortvalue_from_shape_and_type"), "Use run, with numpy arrays."),
    **dict.fromkeys(
        ("get_input_memory_infos", "get_output_memory_infos", "get_input_epdevices", "set_ep_dynamic_options"),
        "get_providers tells where the model runs.",
    ),
    "get_provider_graph_assignment_info": "`cinn-ray explain` shows which ops run where.",
    "release_captured_graph": "A model keeps and releases its CUDA graphs by itself.",
}
_FILES_NOT_WRITTEN = {"optimized_model_filepath": "optimized model", "enable_profiling": "profile"}


class FeedError(InputError, ValueError):
    """A call leaves out an input or names an unknown output. Code for onnxruntime catches ValueError for the first."""


class InferenceSession:
    """Runs a model from a kernel database behind onnxruntime's interface. `model` is what `cinn_ray.load` gave."""

    def __init__(
        self,
        path_or_bytes: ModelSource | bytes,
        sess_options: Any = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        *,
        db: Location = None,
        enable_fallback: object = True,
        disabled_optimizers: object = None,
        read_config_from_model: object = None,
        **options: Any,
    ) -> None:
        """`options` are those of `cinn_ray.load`, and take precedence over what onnxruntime's arguments imply."""
        self._source = Serialized(path_or_bytes) if isinstance(path_or_bytes, bytes) else path_or_bytes
        self._session_options, self._options = sess_options, {"db": db, **options}
        self._may_use_cpu = enable_fallback not in (0, "0")
        if threads := getattr(sess_options, "intra_op_num_threads", 0):
            self._options.setdefault("threads", threads)
        for option, file in _FILES_NOT_WRITTEN.items():
            if getattr(sess_options, option, None):
                warn(f"sess_options.{option} is set, but cinn-ray writes no {file}.", stacklevel=2)
        refuse_added_weights(self._source, sess_options)
        self.set_providers(providers, provider_options)

    def __getattr__(self, name: str) -> Any:
        if name in _UNSUPPORTED:
            raise AttributeError(f"cinn_ray.InferenceSession does not support {name}. {_UNSUPPORTED[name]}")
        raise AttributeError(f"'InferenceSession' object has no attribute {name!r}")

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the model as `load`'s does. onnxruntime's options cannot be pickled, and `db` may hold a password."""
        return vars(self) | {"_session_options": None, "_source": None, "_options": {}}

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """Return the named outputs in host memory, or all of them if none is named."""
        return self._run(output_names, input_feed, run_options, None)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Run in another thread, which then passes the outputs, `user_data` and an error's text to the callback."""
        feeds = self._feeds(input_feed)

        def work() -> None:
            try:
                results, problem = self.run(output_names, feeds, run_options), ""
            except Exception as error:  # The caller waits for the callback, whatever has gone wrong.
                results, problem = [], str(error) or repr(error)
            callback(results, user_data, problem)

        threading.Thread(target=work, name="cinn-ray-run-async").start()

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        return as_ort_values(self.run(output_names, input_dict_ort_values, run_options))

    def io_binding(self) -> IOBinding:
        return IOBinding()

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        if not iobinding.outputs:
            raise UsageError("No output is bound. Call bind_output for each one that you want.")
        out = {name: array for name, array in iobinding.outputs.items() if array is not None}
        iobinding.results = self._run(list(iobinding.outputs), iobinding.inputs, run_options, out or None)

    def get_inputs(self) -> list[NodeArg]:
        return self._description.inputs

    def get_outputs(self) -> list[NodeArg]:
        return self._description.outputs

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._description.overridable

    def get_modelmeta(self) -> ModelMetadata:
        return self._description.metadata

    def get_session_options(self) -> Any:
        """Return the options that the session was given, or None."""
        return self._session_options

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._providers

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        """Load the model for the first of these providers that this machine has."""
        if self._source is None:
            raise UsageError("A session that was pickled or copied keeps its providers. Make a new one.")
        options = self._options
        if options.get("target") is None:
            may_use_cpu = self._may_use_cpu and _config(self._session_options, "disable_cpu_ep_fallback") != "1"
            options = choose_target(providers, provider_options, may_use_cpu) | {
                name: value for name, value in options.items() if name != "target"
            }
        self.model = load(self._source, **options)
        self._description = describe(self.model)
        self._providers = providers_of(self.model.target, options.get("device", 0))
        # A LoRA adapter feeds initializers whose rank is a dynamic dim.
        self._takes_adapters = any(
            not isinstance(size, int) for it in self._description.overridable for size in it.shape
        )

    def enable_fallback(self) -> None:
        self._may_use_cpu = True

    def disable_fallback(self) -> None:
        self._may_use_cpu = False

    def _run(
        self, names: Sequence[str] | None, feeds: Mapping[str, Any], run_options: Any, out: Mapping[str, Array] | None
    ) -> list[Any]:
        if isinstance(names, str):
            raise FeedError(f"output_names must be None or a list, such as [{names!r}].")
        known = self.model.output_names
        names = [] if names is None else list(names)  # An iterator can be read only once.
        for name in names:
            if name not in known:
                listing = ", ".join(map(repr, known))
                raise FeedError(f"The model has no output {name!r}.{suggest(str(name), known)} It has {listing}.")
        if getattr(run_options, "terminate", False):
            raise UsageError("The call was not made, since run_options.terminate is set.")
        if run_options is not None and self._takes_adapters:
            raise UsageError(
                "run_options may hold a LoRA adapter for this model, which cinn-ray cannot read. Leave them out, and "
                "feed the adapter's arrays as inputs."
            )
        given = self._feeds(feeds)
        try:
            results = self.model.run(given, out=out)
        except InputError as error:
            if given.keys() >= set(self.model.input_names):
                raise
            raise FeedError(*error.args) from None
        wanted = [results[name] for name in names or (each.name for each in self._description.outputs)]
        return [each.numpy() if hasattr(each, "numpy") else each for each in wanted]

    def _feeds(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Return the feeds as `Model.run` takes them. To onnxruntime, None is an input that is left out."""
        if not isinstance(feeds, Mapping):
            raise FeedError(f"input_feed must be a dict from input names to arrays, not a {type(feeds).__name__}.")
        return {name: it.numpy() if is_ort_value(it) else it for name, it in feeds.items() if it is not None}


def _config(session_options: Any, key: str) -> str:
    """Return an entry of a session's configuration, or "". onnxruntime raises for one that is not set."""
    try:
        return str(session_options.get_session_config_entry(f"session.{key}")) if session_options else ""
    except RuntimeError:
        return ""
