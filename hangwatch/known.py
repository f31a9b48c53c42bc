"""The private names of CPython, torch and Lightning that hangwatch matches.

A name holds for CPython 3.9 to 3.13, torch 2.1 to 2.13 and Lightning 2.1 to 2.6, unless `only`
gives other versions, as "first-last" with either end left open. The tests called test_known look
each name up in the installed version. Code inside the job imports this, so it imports nothing.
"""

Calls = tuple[tuple[str, str], ...]  # (module, function), as a stack frame shows them
LISTED: list[tuple[str, str, str, str]] = []  # (what it is, module, name, only), for the tests


def _calls(module: str, *functions: str, only: str = "") -> Calls:
    """List these functions of a module for the tests, and return them as frames show them."""
    LISTED.extend(("function", module, function, only) for function in functions)
    return tuple((module, function) for function in functions)


def _name(module: str, name: str, only: str = "", what: str = "name") -> str:
    """List an attribute, a variable or a text that this module's code has, and return it."""
    LISTED.append((what, module, name, only))
    return name


def _module(module: str, only: str = "") -> str:
    return _name(module, module, only, what="module")


def functions(calls: Calls) -> tuple[str, ...]:
    """Return the bare names, for code that sees a frame's function but not its module."""
    return tuple(function for _, function in calls)


def lane(backend: str, group: str) -> str:
    """Name the order in which collectives pair up. gloo and NCCL each have their own."""
    return f"{NCCL}:{group}" if backend.startswith(NCCL) else group


# CPython: threads, processes and how they end.
CONNECTIONS = _module("multiprocessing.connection")
PROCESS_QUEUES = _module("multiprocessing.queues")
PROCESS_LOCKS = _module("multiprocessing.synchronize")
SPAWN = _module("multiprocessing.spawn")
FORK_SERVER = _module("multiprocessing.forkserver")
STREAMS = _module("asyncio.streams"), _module("asyncio.selector_events")
SPAWN_FLAG = _name(SPAWN, "--multiprocessing-fork")
# The command of a spawned child, a fork server or a resource tracker, as a regular expression.
HELPER_COMMAND = r" -c (?:import sys; )?from multiprocessing\."
MAIN_IMPORT = _calls(SPAWN, "_fixup_main_from_path", "_fixup_main_from_name")
FEEDER_THREAD = _name(PROCESS_QUEUES, "QueueFeederThread")
ALL_THREADS = _name("threading", "_active")
THREAD_NAME = _name("threading", "_name")
THREAD_KERNEL_ID = _name("threading", "_native_id")
THREAD_IS_DAEMON = _name("threading", "_daemonic")
IS_GIL_ENABLED = _name("sys", "_is_gil_enabled", "3.13-")
BEFORE_JOINING_THREADS = _name("threading", "_register_atexit")
PROGRAM_START = _name("subprocess", "_execute_child")
MODULE_RUNNER = _name("runpy", "_run_module_as_main")
# A process with one of these on its stack was started by multiprocessing, or by a copy of it.
CHILD_START_FILES = tuple(
    f"/{package}/{module}.py"
    for package in ("multiprocessing", "multiprocess", "billiard", "loky/backend")
    for module in ("spawn", "forkserver", "popen_fork", "popen_loky_posix")
)
SHUTTING_DOWN = _name("threading", "_SHUTTING_DOWN")
THREAD_START = _calls("threading", "_bootstrap", "_bootstrap_inner")
PROCESS_START = _calls("multiprocessing.process", "_bootstrap")
THREADS_EXIT = _calls("threading", "_shutdown")
PROCESS_EXIT = _calls("multiprocessing.util", "_exit_function")
# Below these, a forked child has its parent's frames. In 3.13 it exits after its bootstrap.
OUTERMOST = PROCESS_START + PROCESS_EXIT
CHILD_LAUNCH = _calls("multiprocessing.popen_spawn_posix", "_launch")
THREAD_JOIN = _calls("threading", "join")
PROCESS_JOIN = (
    _calls("multiprocessing.popen_fork", "wait", "poll")
    + _calls("multiprocessing.popen_forkserver", "poll")
    + _calls("subprocess", "_wait")
)

# CPython: locks, queues and events.
THREAD_ACQUIRE = _calls("threading", "__enter__", "acquire", "_acquire_restore")
PROCESS_ACQUIRE = _calls(PROCESS_LOCKS, "__enter__")
TASK_ACQUIRE = _calls("asyncio.locks", "acquire")
TASK_WITH = _calls("asyncio.locks", "__aenter__")
IMPORT_ACQUIRE = _calls("importlib._bootstrap", "acquire")
THREAD_WAIT = _calls("threading", "wait")
CONDITION_WAITER = _name("threading", "waiter")
PROCESS_WAIT = _calls(PROCESS_LOCKS, "wait")
TIMER_WAIT = THREAD_WAIT + THREAD_WAIT + _calls("threading", "run")  # a Condition in an Event
BARRIER_WAIT = _calls("threading", "_wait")
TASK_WAIT = _calls("asyncio.locks", "wait")
QUEUE_JOIN = _calls("queue", "join") + _calls("asyncio.queues", "join")
QUEUE_GET = _calls("queue", "get") + _calls("asyncio.queues", "get")
QUEUE_PUT = _calls("queue", "put") + _calls("asyncio.queues", "put")
PROCESS_QUEUE_JOIN = _calls(PROCESS_QUEUES, "join")
PROCESS_QUEUE_GET = _calls(PROCESS_QUEUES, "get")
PROCESS_QUEUE_PUT = _calls(PROCESS_QUEUES, "put")
WRITE_LOCK = _name(PROCESS_QUEUES, "_wlock")
FEEDER = _calls(PROCESS_QUEUES, "_feed")
FEEDER_JOIN = _calls(PROCESS_QUEUES, "_finalize_join")
CONNECTION_SEND = _calls(CONNECTIONS, "_send")
MANAGER_CALL = _calls("multiprocessing.managers", "_callmethod")
MANAGER_LOOP = _calls("multiprocessing.managers", "serve_forever")
MANAGER_RELAY = _calls("multiprocessing.managers", "serve_client")
VALUE_LOCK = _name("multiprocessing.sharedctypes", "_lock")

# CPython: pools, and the threads that do nothing until they are given work.
TERMINATE_POOL = _name("multiprocessing.pool", "_terminate_pool")
FINALIZERS = _name("multiprocessing.util", "_finalizer_registry")
FINALIZER_CALLBACK = _name("multiprocessing.util", "_callback")
FINALIZER_ARGUMENTS = _name("multiprocessing.util", "_args")
POOL_RESULT = _calls("multiprocessing.pool", "wait", "get", "next")
FUTURE_RESULT = _calls("concurrent.futures._base", "result", "exception", "wait", "as_completed")
FUTURE_STATE = _name("concurrent.futures._base", "_state")
THREAD_POOL = _module("concurrent.futures.thread")
TASK_RUNNERS = _calls("multiprocessing.pool", "worker")
TASK_RUNNERS += _calls("concurrent.futures.process", "_process_worker")
TASK_TAKERS = TASK_RUNNERS + _calls(THREAD_POOL, "_worker")
POOL_LOOPS = TASK_TAKERS + _calls("multiprocessing.pool", "_handle_tasks", "_handle_results")
POOL_LOOPS += _calls("concurrent.futures.process", "run")
RESOURCE_SHARER = _calls("multiprocessing.resource_sharer", "_serve")
POOL = _module("multiprocessing.pool")
POOL_TASKS = _calls(POOL, "_handle_tasks")
POOL_RESULTS = _calls(POOL, "_handle_results")
POOL_TERMINATE = _calls(POOL, "_terminate_pool")
POOL_UPKEEP = _calls(POOL, "_handle_workers")
HELPER_LOOPS = FEEDER + RESOURCE_SHARER + POOL_UPKEEP
HELPER_LOOPS += _calls("multiprocessing.resource_tracker", "main") + _calls(FORK_SERVER, "main")
IDLING = (  # what stands above such a loop while it is idle
    _calls(CONNECTIONS, "wait", "poll", "_poll", "recv", "_recv", "recv_bytes", "_recv_bytes")
    + _calls(CONNECTIONS, "accept", "__enter__")
    + _calls("multiprocessing.pool", "_wait_for_updates", "get")
    + _calls("concurrent.futures.process", "wait_result_broken_or_wakeup")
    + _calls("selectors", "select")
)

# CPython: exceptions.
POOL_ERROR = _name("multiprocessing.pool", "ExceptionWithTraceback")
EXECUTOR_ERROR = _name("concurrent.futures.process", "_ExceptionWithTraceback")
TRACEBACK_HEAD = _name("traceback", "Traceback (most recent call last):\n")
CURRENT_EXCEPTIONS = _name("sys", "_current_exceptions", "3.10-")
# After these the job measures what may have run out. Only diagnose/errors decides that it has.
WRITE_FAILED = (
    r"\[Errno (27|28|122)\]|No space left on device|Disk quota exceeded|File too large"
    r"|\. unexpected pos |file write failed|iostream error|requested and \d+ written"
)
NO_DESCRIPTOR = r"\[Errno 24\]|Too many open files|received 0 items of ancdata"
SHARED_TENSOR_FILES = "/dev/shm/", "/memfd:"

# CPython: asyncio.
EVENT_LOOP = _calls("asyncio.base_events", "_run_once")
IDLE_EVENT_LOOP = _calls("selectors", "select") + EVENT_LOOP
TASK_SLEEP = _calls("asyncio.tasks", "sleep")
ALL_TASKS = _name("asyncio.tasks", "_all_tasks", "-3.11")
SCHEDULED_TASKS = _name("asyncio.tasks", "_scheduled_tasks", "3.12-")
TASK_AWAITS = _name("asyncio.tasks", "_fut_waiter")
GATHERED = _name("asyncio.tasks", "_children")
TASK_ERROR = _name("asyncio.futures", "_exception")
TASK_LOOP = _name("asyncio.futures", "_loop")

# torch: the DataLoader.
LOADER = _module("torch.utils.data.dataloader")
BATCH_WAIT = _calls(LOADER, "_try_get_data", "_get_data")
NEXT_BATCH = _calls(LOADER, "__next__", "__iter__")
PASS_BEGINS = _calls(LOADER, "__init__", "_reset")  # of its iterators
LOADER_IN_ORDER = _name(LOADER, "_in_order", "2.6-")
_WORKER = "torch.utils.data._utils.worker"
PIN_MEMORY = "torch.utils.data._utils.pin_memory"
WORKER_LOOP = _calls(_WORKER, "_worker_loop")
WORKER_ID = _name(_WORKER, "worker_id")
WORKER_INDICES = _name(_WORKER, "index")
WORKER_NAME = _name(_WORKER, "pt_data_worker", "2.4-")
WORKER_SIGNALS = _module("torch.utils.data._utils.signal_handling")
SIGCHLD_FILE = WORKER_SIGNALS.replace(".", "/") + ".py"
SET_WORKERS = _name(WORKER_SIGNALS, "_set_worker_pids")
FORGET_WORKERS = _name(WORKER_SIGNALS, "_remove_worker_pids")
_FETCH = _module("torch.utils.data._utils.fetch")
FETCH_FILE = _FETCH.replace(".", "/") + ".py"
FETCH_INDICES = _name(_FETCH, "possibly_batched_index")
FETCHERS = _name(_FETCH, "_MapDatasetFetcher"), _name(_FETCH, "_IterableDatasetFetcher")
PIN_MEMORY_LOOP = _calls(PIN_MEMORY, "_pin_memory_loop")
PIN_MEMORY_STEP = _calls(PIN_MEMORY, "do_one_step")

# torch: collectives and launchers.
C10D = "torch.distributed.distributed_c10d"
C10D_NATIVE = "torch._C._distributed_c10d"
AUTOGRAD = _module("torch.autograd")
DDP = _module("torch.nn.parallel")
OPTIMIZERS = _module("torch.optim")
STEP_HOOKS = _name("torch.optim.optimizer", "_global_optimizer_post_hooks")
STEP_MODULES = AUTOGRAD, DDP, OPTIMIZERS, _module("torch.utils.data")
AUTOGRAD_THREAD = _name("libtorch_cpu.so", "pt_autograd", "2.5-", what="native")
GLOO_THREAD = _name("libtorch_cpu.so", "gloo", what="native")
GROUP_TABLE = _name(C10D, "_world")
INIT_GROUP = _calls(C10D, "init_process_group")
INIT_ARGUMENTS = _name(C10D, "rank"), _name(C10D, "world_size")
CONNECT_GROUP = _name(C10D, "_new_process_group_helper")
SEND_OR_RECV = _calls(C10D, "send", "recv")
GLOO = "gloo"
NCCL = "nccl"  # The back ends "nccl2" and "nccl-lazy" are NCCL too.
RECORDER_SIZES = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"  # The first one wins.
NATIVE_STACKS = "TORCH_FR_CPP_STACK", "TORCH_NCCL_TRACE_CPP_STACK"
ENQUEUED = _name("libtorch_cpu.so", "last_enqueued_collective", "2.8-", what="native")
COMPLETED = _name("libtorch_cpu.so", "last_completed_collective", "2.8-", what="native")
ATTACH_RECORDER = _name(C10D, "_maybe_attach_flight_recorder", "2.15-")
NAME_GROUP, SET_DEFAULT_GROUP = functions(_calls(C10D, "_process_group_name", "_update_default_pg"))
GLOO_DUMP = _name(C10D_NATIVE, "_dump_fr_trace", "2.8-")
NCCL_DUMP = _name(C10D_NATIVE, "_dump_nccl_trace", "2.2-", what="cuda")
MAKE_GROUP = _name(C10D, "_new_group_with_tag")
ONLY_MEMBERS_CALL = "use_local_synchronization"
PEER_LOOKUP = _name(C10D, "_canonicalize_group_rank", "2.6-")
DDP_SET_UP = _name(f"{DDP}.distributed", "_ddp_init_helper")
DDP_CHANGES_GROUP = _name(f"{DDP}.distributed", "_update_process_group", "2.2-")
CALL_WRAPPERS = (
    "/c10d_logger.py",
    "/nn/modules/module.py",
    "/_contextlib.py",
    "/typing_extensions.py",
)
DECORATOR_FUNCTIONS = "wrapper", "wrapped_fn", "wrapped_func", "inner", "decorate_context"
MODEL_WRAPPERS = DDP, _module("torch.distributed.fsdp"), _module("torch.distributed.utils")
RENDEZVOUS = _module("torch.distributed.rendezvous")
MEET_BY_URL = _name(C10D, "rendezvous")
GROUP_URL = _name(C10D, "_default_pg_init_method")
STORE_CREATION = _calls(RENDEZVOUS, "_create_c10d_store")
STORE_ADDRESS = _name(RENDEZVOUS, "hostname"), _name(RENDEZVOUS, "port")
# TCPStore's protocol, from c10d/TCPStoreBackend.hpp. tests/system/test_store.py speaks it to torch.
STORE_PROTOCOL_SINCE = [2, 3]
STORE_MAGIC = 0x3C85F7CE
STORE_THREAD = "pt_tcpstore"
STORE_VALIDATE = 0
STORE_SET = 1
STORE_COMPARE_SET = 2
STORE_CHECK = 5
STORE_DELETE = 8
STORE_APPEND = 9
AGENT_RENDEZVOUS = _module("torch.distributed.elastic.rendezvous")
TORCH_SPAWN = "torch.multiprocessing.spawn"
SPAWN_JOIN = _calls(TORCH_SPAWN, "join")
SPAWNED_RANK = _calls(TORCH_SPAWN, "_wrap")
SPAWN_INDEX = _name(TORCH_SPAWN, "i")
LAUNCHERS = _module("torch.distributed.elastic"), _module("torch.distributed.launcher"), TORCH_SPAWN
MAX_RESTARTS = _name(
    "torch.distributed.elastic.agent.server.local_elastic_agent", "TORCHELASTIC_MAX_RESTARTS"
)
RANK_STARTER = _module("torch.distributed.elastic.multiprocessing.api")
LAUNCHER_THREADS = _calls(f"{AGENT_RENDEZVOUS}.utils", "_run")  # the agent's keep-alive
LAUNCHER_THREADS += _calls("torch.distributed.elastic.multiprocessing.tail_log", "tail_logfile")
NCCL_THREAD = "NCCL"  # NCCL names its threads only under NCCL_SET_THREAD_NAME=1.
RUNTIME_THREADS = "pt_", GLOO_THREAD, "cuda", NCCL_THREAD  # how the names of native threads begin

# torch: what the census reads.
_NATIVE = "torch._C"
TENSOR_BASES = "torch._C.TensorBase", "torch._C._TensorBase"  # The second is of torch 2.1.
HAS_STORAGE = _name(_NATIVE, "_has_storage")
STORAGE_USERS = _name(_NATIVE, "_storage_Use_Count")
STORAGE_ADDRESS = _name("torch.storage", "_cdata")
VIEW_BASE = _name("libtorch_python.so", "_base", what="native")
NODE_NUMBER = _name("libtorch_python.so", "_sequence_nr", what="native")
JIT_TRACER = _name(_NATIVE, "_get_tracing_state")
EVAL_FRAME = "torch._C._dynamo.eval_frame"
SET_EVAL_FRAME = _name(EVAL_FRAME, "set_eval_frame")
GPU_COUNTERS = _name("torch.cuda.memory", "_cuda_memoryStats")
GPU_ALLOCATOR = _name("torch.cuda.memory", "_cuda_getAllocatorBackend")
GPU_GENERATORS = _name("torch.cuda", "default_generators")  # one for each device
_MODULE = "torch.nn.modules.module"
MODULE_TABLES = tuple(_name(_MODULE, name) for name in ("_modules", "_parameters", "_buffers"))
FIGURES = "figs"
# The tables of libraries that jobs fill: a module, a class in it or "", and the table's name.
REGISTRIES = (
    ("matplotlib._pylab_helpers", "Gcf", FIGURES),
    ("logging", "", "root"),
    (_MODULE, "", _name(_MODULE, "_global_forward_hooks")),
    (_MODULE, "", _name(_MODULE, "_global_forward_pre_hooks")),
)

# torch: GPUs.
CUDA = _module("torch.cuda")
GROUP_BACKENDS = _name(C10D, "pg_backend_config")
CUDA_STARTED = _name(CUDA, "_initialized")
CUDA_FORKED = _name(CUDA, "_is_in_bad_fork")
CAPTURE_BEGIN = _name(f"{CUDA}.graphs", "capture_begin")
CAPTURE_ENDS = (
    _name(f"{CUDA}.graphs", "capture_end"),
    _name(f"{CUDA}.graphs", "capture_end_pre", "2.16-"),
)
BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"
NCCL_TIMEOUT = (  # in what torch's watchdog throws, and in what the calls that it frees raise
    r"Watchdog caught collective operation timeout|watchdog got stuck|due to a collective timeout"
    r"|NCCL communicator was aborted.*[Tt]ime ?out"
    r"|Operation timed out after \d+ ms|NCCL operation timed out|Work timed out during finalize"
)
# nccl2 ends a rank in this function, with no last words, after a timeout or an error of NCCL's.
NCCL_ABORT = "nccl2::ProcessGroupNCCL::abortProcess"
LAUNCH_COUNT = "_get_sequence_number_for_group"
# These call collectives from C++, and so are the top frames while NCCL first connects the ranks.
FIRST_COLLECTIVES = _calls(
    "torch.distributed.utils", "_verify_param_shape_across_processes", "_sync_params_and_buffers"
)
KERNEL_LAUNCHERS = "triton", "torch._inductor", CUDA
DRIVER_LIBRARY = "libcuda.so"

# torch: what a rescue checkpoint hooks, asks and refuses.
PRE_STEP_HOOKS = _name("torch.optim.optimizer", "_global_optimizer_pre_hooks")
ITERATED_DATASET = _name("torch.utils.data.dataloader", "_dataset")
BATCHES_GIVEN = _name("torch.utils.data.dataloader", "_num_yielded")
INDEX_SAMPLER = _name("torch.utils.data.dataloader", "_index_sampler")
SCHEMA = _name("torch._ops", "_schema")
BELOW_VERSIONS = _name("torch._C", "_AutoDispatchBelowADInplaceOrView")
DISPATCH_MODES = _module("torch.utils._python_dispatch")
PUSH_DISPATCH_MODE = _name("torch._C", "_push_on_torch_dispatch_stack")
POP_DISPATCH_MODE = _name("torch._C", "_pop_torch_dispatch_stack")
ABORT_GROUP = _name("torch.distributed.distributed_c10d", "_abort_process_group", "2.6-")
BACKEND_ERROR = "get_error"  # of a back end; a CPU build has no NCCL in which to look it up
NO_BACKEND_ERROR = "SUCCESS"
FSDP_MARK = _name("torch.distributed.fsdp._common_utils", "_fsdp_flattened")
SHARDED_OPTIMIZERS = (_name("torch.distributed.optim", "ZeroRedundancyOptimizer"),)
SHARDED_TENSORS = (
    _name("torch.distributed._tensor", "DTensor"),
    _name("torch.distributed._shard.sharded_tensor", "ShardedTensor"),
    _name("torch.distributed.fsdp", "FlatParameter"),
)

# Lightning: the same for its checkpoints. The modules are named from the package on.
EPOCH_LOOP_MODULE = "loops.training_epoch_loop"
EPOCH_LOOP = _name(f"pytorch_lightning.{EPOCH_LOOP_MODULE}", "_TrainingEpochLoop")
TRAINING_LOADERS = _name("pytorch_lightning.loops.fit_loop", "_combined_loader")
LOADER_STATES = _name("pytorch_lightning.loops.fit_loop", "_state_dicts", "2.2-")
CONNECTOR_MODULE = "trainer.connectors.checkpoint_connector"
_CONNECTORS = f"pytorch_lightning.{CONNECTOR_MODULE}"
CONNECTOR = _name(_CONNECTORS, "_CheckpointConnector")
CHECKPOINT_CONNECTOR = _name("pytorch_lightning.trainer.trainer", "_checkpoint_connector")
PARSE_CHECKPOINT_PATH = _name(_CONNECTORS, "_parse_ckpt_path")
FIND_LAST = _name(_CONNECTORS, "_find_last_checkpoints")
CALL_MODULE = _name(_CONNECTORS, "_call_lightning_module_hook")
CALL_DATA_MODULE = _name(_CONNECTORS, "_call_lightning_datamodule_hook")
CALL_SAVE_CALLBACKS = _name(_CONNECTORS, "_call_callbacks_on_save_checkpoint")

# Compilers. These modules are on the stack while code is compiled, and not while it runs.
COMPILERS = (
    _module("torch._dynamo.convert_frame"),
    _module("torch._inductor.compile_fx"),
    _module("torch._inductor.codecache"),
    _module("torch._inductor.async_compile", only="2.4-"),
    _module("torch.utils.cpp_extension"),
    "triton.compiler",
    "triton.runtime.autotuner",
    "numba.core.compiler",
)
# Parts of the commands of servers that a library starts on first use, and keeps until the exit.
SHARED_SERVERS = (
    *(FORK_SERVER, "resource_tracker import main", "torch_shm_manager", "/compile_worker/"),
    *("wandb-core", "-m wandb service", "/ray/core/", "/ray/dashboard/", "/ray/_private/"),
    "/ray/autoscaler/",
)
COMPILER_PROGRAMS = ("cc1", "cc1plus", "clang", "clang++", "nvcc", "cicc", "ptxas", "ninja", "ld")

# Native crashes: names in glibc, libstdc++, CPython, torch, gloo, Numba and Java's bridges.
ABORT_MESSAGE = "__abort_msg"
INTERPRETER_LOOP = "_PyEval_EvalFrameDefault"
TERMINATING = "std::terminate", "__cxa_throw", "__cxa_rethrow", "std::rethrow_exception"
DYING = (*TERMINATING, "raise", "abort", "__assert_fail", "_Unwind_Resume")
THREAD_EXIT = "pthread_exit"
PROCESS_GROUP_NAMESPACE = "c10d::"
ALLOCATING = "malloc", "calloc", "realloc", "free", "cfree", "_int_malloc", "_int_free"
# Patterns for the names of files: what only calls or dies, and what shares out a call's work.
C_LIBRARY = r"lib(c|pthread)[.-]"
INTERPRETER = r"(lib)?python"
RUNTIME = rf"{C_LIBRARY}|{INTERPRETER}|lib(stdc\+\+|gcc_s|ffi)|ld-linux|_ctypes\."
WORK_SHARING = r"lib(gomp|i?omp|tbb|\w*openblas)|(workqueue|omppool|tbbpool)\."
WORKER_HANDLERS_LIBRARY = "libtorch_python.so"
WORKER_INFO = _name(_WORKER, "WorkerInfo")
OWN_WORKER_INFO = _name(_WORKER, "_worker_info")
GLOO_SIZE_CHECK = _name("libtorch_cpu.so", "op.preamble.length <= op.nbytes", what="native")
GLOO_NAMESPACE = "gloo::"
DISTRIBUTED = _module("torch.distributed")
NUMBA_OPENMP = "omppool."
JAVA_VARIABLES = ("JAVA_HOME", "CLASSPATH")
JAVA_BRIDGES = ("jpype", "jnius", "jnius_config")

# Lightning. It is also installed as lightning.pytorch, so only the functions' names are matched.
LIGHTNING = "pytorch_lightning", "lightning", "lightning_fabric"
# Rank 0's thread that ends the whole job once another rank has died.
RANK_OBSERVER = _calls("lightning_fabric.strategies.launchers.subprocess_script", "run")
RANK_OBSERVER += (("lightning.fabric.strategies.launchers.subprocess_script", "run"),)
_SIGNALS = "pytorch_lightning.trainer.connectors.signal_connector"
COMPOSED_HANDLERS = _name(_SIGNALS, "signal_handlers")
REQUEUE_HANDLER = _name(_SIGNALS, "_slurm_sigusr_handler_fn")
TRAINER_CALL = _calls("pytorch_lightning.trainer.call", "_call_and_handle_interrupt")
TRAINER_CALL += _calls(
    "pytorch_lightning.strategies.launchers.multiprocessing", "_wrapping_function"
)
# A running Trainer, Lightning's or that of transformers: a function on the stack, its variable,
# and the paths from there.
TRAINER_IN = {
    "_call_and_handle_interrupt": "trainer",
    "_wrapping_function": "trainer",
    "_inner_training_loop": "self",
}
CALLBACK_LISTS = "callbacks", "callback_handler.callbacks"
_CONNECTOR = _name("pytorch_lightning.trainer.trainer", "_accelerator_connector")
_MODULE = _name("pytorch_lightning.strategies.strategy", "_lightning_module")
LIGHTNING_MODULE = f"{_CONNECTOR}.strategy.{_MODULE}"
TRAINER_FLAGS = (
    "should_stop",
    "control.should_training_stop",
    "control.should_epoch_stop",
    "control.should_save",
    "control.should_evaluate",
    "control.should_log",
)
_RESULTS = "pytorch_lightning.trainer.connectors.logger_connector.result"
_LOOPS = "fit_loop.epoch_loop", "fit_loop.epoch_loop.val_loop", "validate_loop", "test_loop"
_LOOP_RESULTS = _name("pytorch_lightning.loops.training_epoch_loop", "_results")
LOGGED_RESULTS = tuple(f"{loop}.{_LOOP_RESULTS}" for loop in _LOOPS)
IS_SYNCED = f"meta.{_name(_RESULTS, '_sync')}.{_name(_RESULTS, '_should')}"
LOGGING_MODULE = _RESULTS.partition(".")[2]
CALLBACK_CALLERS = "_call_callback_hooks", "_call_callbacks_on_save_checkpoint", "call_event"
RANK_ZERO_WRAPPER = _calls("lightning_utilities.core.rank_zero", "wrapped_fn")
TRAINER_LOOP = _calls("pytorch_lightning.trainer.trainer", "_run_stage")
TRAINER_LOOP += _calls("pytorch_lightning.core.module", "training_step")

# IPython 8 and 9, and ipykernel 6 and 7.
IPYTHON_SHELL = "IPython.core.interactiveshell"
THE_SHELL = "_instance"
CELL_NUMBERS = "_filename_map"  # of the shell's compiler
KERNEL_PROMPT = (("ipykernel.kernelbase", "_input_request"),)
KERNEL_PACKAGES = "ipykernel", "IPython"
KERNEL_THREAD_START = (("ipykernel.ipkernel", "run_closure"),)  # below the user's threads too

# Other libraries. The recordings in tests/recordings/libraries show the versions that were run.
LOCK_FILE_NAMES = {"filelock": "lock_filename", "fasteners": "path", "portalocker": "filename"}
SOFT_LOCK = "Soft"  # in the names of filelock's classes that use no lock of the kernel's
EVENT_WRITER = (  # the thread of a SummaryWriter
    ("tensorboard.summary.writer.event_file_writer", "_run"),
    ("tensorboardX.event_file_writer", "run"),
)
POOL_POLLS = (
    ("datasets.utils.py_utils", "iflatmap_unordered"),
    ("joblib.parallel", "_retrieve"),
)
# Modules and classes that are copies of others, with the same functions. A longer name comes first.
PROCESS_PACKAGES = "multiprocess", "billiard"
_STATEFUL = "torchdata.stateful_dataloader"
_COPIES = {
    **dict.fromkeys(PROCESS_PACKAGES, "multiprocessing"),
    "loky.backend": "multiprocessing",
    "loky.process_executor": "concurrent.futures.process",
    f"{_STATEFUL}.stateful_dataloader._StatefulMultiProcessingDataLoaderIter": (
        f"{LOADER}._MultiProcessingDataLoaderIter"
    ),
    f"{_STATEFUL}.stateful_dataloader": LOADER,
    f"{_STATEFUL}.worker": _WORKER,
}


def original(name: str) -> str:
    """Return the module or class of which this one is a copy, or else its own name."""
    bare = name.removeprefix("joblib.externals.")
    for copy, source in _COPIES.items():
        if bare == copy or bare.startswith(f"{copy}."):
            return source + bare[len(copy) :]
    return name


# The packages that are never the user's own code, however they were installed or started.
_INFRASTRUCTURE = """
hangwatch torch torchvision torchaudio torchdata torchcodec torchmetrics torchrec torchao triton
functorch torch_xla torch_geometric pytorch_lightning lightning lightning_fabric lightning_utilities
litdata transformers accelerate datasets diffusers peft trl evaluate tokenizers safetensors timm
huggingface_hub sentence_transformers deepspeed megatron fairscale horovod ignite composer streaming
apex transformer_engine flash_attn xformers bitsandbytes nvidia nvidia_resiliency_ext mmengine monai
ray dask distributed joblib loky multiprocess billiard pathos dill cloudpickle submitit mpi4py
hydra omegaconf jsonargparse click typer fire absl optuna gym gymnasium webdataset albumentations
wandb mlflow tensorboard tensorboardX comet_ml clearml neptune loguru tqdm rich wrapt decorator
numpy scipy pandas polars pyarrow sklearn skimage numba llvmlite cv2 PIL h5py lmdb zarr xarray av
decord librosa soundfile matplotlib xgboost lightgbm faiss jax tensorflow onnxruntime duckdb yaml
filelock portalocker fasteners fsspec s3fs gcsfs boto3 botocore s3transfer google azure grpc zmq
requests urllib3 httpx httpcore aiohttp anyio tenacity backoff redis pymongo sqlalchemy psutil
IPython ipykernel ipykernel_launcher traitlets tornado debugpy pytest _pytest pluggy
"""
INFRASTRUCTURE = frozenset(_INFRASTRUCTURE.split())
DISTRIBUTED_AS = {
    "lightning_fabric": "pytorch_lightning",
    "sklearn": "scikit_learn",
    "PIL": "pillow",
}
TORCH_WAITS = DISTRIBUTED, AUTOGRAD, DDP, LOADER

# The classes whose objects can be waited for: the kind of each, and the attributes that
# inside/waits/objects.py reads from it.
_LOADER_FIELDS = "_workers", "_task_info", "_rcvd_idx", "_timeout"
WAITABLE: dict[str, tuple[str, ...]] = {
    "_thread.lock": ("lock",),
    "_thread.RLock": ("rlock",),
    "_frozen_importlib._ModuleLock": ("import-lock", "owner"),
    "importlib._bootstrap._ModuleLock": ("import-lock", "owner"),
    "threading.Condition": ("condition", "_lock"),
    "threading.Event": ("event",),
    "threading.Semaphore": ("semaphore",),
    "threading.Barrier": ("barrier",),
    "threading.Thread": ("thread", "_ident"),
    "queue.Queue": ("queue", "unfinished_tasks"),
    "_queue.SimpleQueue": ("queue",),
    "concurrent.futures._base.Future": ("future",),
    "subprocess.Popen": ("process", "pid"),
    "multiprocessing.process.BaseProcess": ("process", "_popen.pid"),
    "multiprocessing.popen_fork.Popen": ("process", "pid"),
    "multiprocessing.synchronize.SemLock": ("process-lock", "_semlock"),
    "multiprocessing.synchronize.Condition": ("condition", "_lock"),
    "multiprocessing.connection._ConnectionBase": ("channel", "_handle"),
    "multiprocessing.pool.ApplyResult": ("pool-result", "_pool._pool"),
    "multiprocessing.pool.IMapIterator": ("pool-result", "_pool._pool"),
    "_io.FileIO": ("file",),
    "asyncio.locks.Lock": ("task-lock", "_locked"),
    "asyncio.locks.Semaphore": ("semaphore",),
    "asyncio.locks.Event": ("event",),
    "asyncio.locks.Condition": ("condition", "_lock"),
    "asyncio.queues.Queue": ("queue", "_unfinished_tasks"),
    f"{LOADER}._MultiProcessingDataLoaderIter": ("loader", *_LOADER_FIELDS),
    f"{C10D_NATIVE}.Work": ("work",),
    f"{C10D}.Work": ("work",),
}
