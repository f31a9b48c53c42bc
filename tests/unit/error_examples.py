"""For each rule on exceptions, by its id: errors that it must match, and near misses.

An error that a GPU or another library raises is from the public report or the source that its
rule cites. tests/system/test_real_errors.py raises the others for real.
"""

import builtins
import errno
import os
import re
from dataclasses import replace
from typing import NamedTuple

from hangwatch.model.error import Disk, Error, OpenFiles, Raised
from hangwatch.model.frame import Frame
from hangwatch.model.quote import Logged
from hangwatch.model.snapshot import Block, Site

USERS_LINE = Frame("/job/train.py", 7, "step")


class Examples(NamedTuple):
    matches: list
    misses: list


def error(classes, message="", raised_in=None, *, steps=0, is_worker=False, **facts):
    """Return a job's record of one exception.

    `classes` is its class and then any bases, such as "torch.OutOfMemoryError RuntimeError".
    `raised_in` is the "module.function" of a library that raised it.
    """
    names = classes.split()
    builtin = getattr(builtins, names[-1], None)
    bases = [base.__name__ for base in builtin.__mro__[:-3]] if builtin else []
    dotted = [name for name in names if "." in name] + [f"builtins.{name}" for name in bases]
    frames = (USERS_LINE,)
    if raised_in:
        *module, function = raised_in.split(".")
        frames = (Frame(f"/env/site-packages/{'/'.join(module)}.py", 1, function), *frames)
    raised = Raised(names[0].rpartition(".")[2], message, frames, 0, tuple(bases), **facts)
    chain = (replace(raised, classes=tuple(dotted)),)
    return Error(chain, "uncaught", steps=steps, is_worker=is_worker)


def runtime_error(message, raised_in=None, **facts):
    return error("RuntimeError", message, raised_in, **facts)


def os_error(number, **facts):
    return error("OSError", f"[Errno {number}] {os.strerror(number)}", errno=number, **facts)


def at_a_path(number, text, *blocks, world=2):
    """Return the error that rank 0 got from this line."""
    site = Site(text, blocks=blocks, calls=tuple(re.findall(r"([\w.]+)\(", text)))
    sites = {f"{USERS_LINE.file}:{USERS_LINE.line}": site}
    return replace(os_error(number), rank=0, world=world, is_rank=True, sites=sites)


def cuda_error(description):
    message = f"CUDA error: {description}\nCUDA kernel errors might be asynchronously reported"
    return error("torch.AcceleratorError RuntimeError", message)


def dist_error(name, message):
    return error(f"torch.distributed.{name} torch.distributed.DistError RuntimeError", message)


def nccl_error(name, last_error):
    start = "NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.hpp:268, NCCL version"
    return dist_error("DistBackendError", f"{start} 2.21.5\n{name}: ...\nLast error:\n{last_error}")


def gloo_error(message):
    place = "/__w/pytorch/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:553"
    return runtime_error(f"[{place}] {message}")


def out_of_memory(figures, steps=0):
    message = f"CUDA out of memory. {figures}"
    return error("torch.OutOfMemoryError RuntimeError", message, steps=steps)


def recursion(*frames):
    (raised,) = error("RecursionError", "maximum recursion depth exceeded").chain
    return Error((replace(raised, frames=frames),), "uncaught")


# pytorch/pytorch#16417
SMALL_REQUEST = (
    "Tried to allocate 22.00 MiB. GPU 0 has a total capacity of 23.65 GiB of which 11.06 MiB is "
    "free. Including non-PyTorch memory, this process has 23.60 GiB memory in use. Of the "
    "allocated memory 22.90 GiB is allocated by PyTorch, and 194.87 MiB is reserved by PyTorch but "
    "unallocated."
)
# pytorch/pytorch#35901, in the wording before torch 2.1
IN_PIECES = (
    "Tried to allocate 10.84 GiB (GPU 0; 23.65 GiB total capacity; 1.06 GiB already allocated; "
    "10.26 GiB free; 12.53 GiB reserved in total by PyTorch)"
)
# wxian3/NeuroLens#2
HUGE = (
    "Tried to allocate 55.57 GiB. GPU 0 has a total capacty of 12.00 GiB of which 9.02 GiB is "
    "free. Of the allocated memory 984.52 MiB is allocated by PyTorch, and 463.48 MiB is reserved "
    "by PyTorch but unallocated."
)
# FoundationVision/GenerateU#10: in a container, torch lists itself as another process.
IN_CONTAINER = (
    "Tried to allocate 496.00 MiB. GPU 0 has a total capacty of 14.75 GiB of which 235.06 MiB is "
    "free. Process 20398 has 14.52 GiB memory in use. Of the allocated memory 14.06 GiB is "
    "allocated by PyTorch, and 330.42 MiB is reserved by PyTorch but unallocated."
)
SHARED = SMALL_REQUEST.replace("23.60 GiB", "3.60 GiB").replace("22.90 GiB", "2.90 GiB")
LARGE_REQUEST = SMALL_REQUEST.replace("22.00 MiB", "4.00 GiB")

FULL = Disk("/data", 1 << 40, 0, 1000, 500, "/data/last.pt", 1 << 20, file_known_by="writer")
ROOMY = replace(FULL, free_bytes=1 << 39)
AT_LIMIT = replace(ROOMY, size_limit=FULL.file_bytes)
IOSTREAM = "basic_ios::clear: iostream error"
UNEXPECTED_POS = "[enforce fail at inline_container.cc:672] . unexpected pos 704 vs 598"
SAVE = "torch.serialization._save"
COLLATE = "torch.utils.data._utils.collate.collate"
LOADER = "torch.utils.data.dataloader._get_data"
UNEVEN = "stack expects each tensor to be equal size, but got [1] at entry 0 and [2] at entry 1"
NO_GRAD = (
    "Cowardly refusing to serialize non-leaf tensor which requires_grad, since autograd does not "
    "support crossing process boundaries."
)
ONE_VALUE = "Expected more than 1 value per channel when training, got input size [1, 8]"
ONE_PIXEL = "Expected more than 1 spatial element when training, got input size [4, 8, 1]"
UNUSED = "Expected to have finished reduction in the prior iteration before starting a new one."
LIGHTNINGS_UNUSED = (
    "It looks like your LightningModule has parameters that were not used in producing the loss"
)

EXAMPLES = {
    "memory.gpu-huge-tensor": Examples(
        matches=[out_of_memory(HUGE, steps=500)],
        misses=[out_of_memory(IN_PIECES)],
    ),
    "memory.gpu-shared": Examples(
        matches=[out_of_memory(SHARED, steps=500)],
        misses=[out_of_memory(IN_CONTAINER)],
    ),
    "memory.gpu-fragmented": Examples(
        matches=[runtime_error(f"CUDA out of memory. {IN_PIECES}")],
        misses=[out_of_memory(SMALL_REQUEST)],
    ),
    "memory.gpu-leak": Examples(
        matches=[out_of_memory(SMALL_REQUEST, steps=500)],
        misses=[out_of_memory(SMALL_REQUEST, steps=2)],
    ),
    "memory.gpu-larger-step": Examples(
        matches=[out_of_memory(LARGE_REQUEST, steps=500)],
        misses=[out_of_memory(LARGE_REQUEST, steps=2)],
    ),
    "memory.gpu-full-in-log": Examples(
        matches=[replace(out_of_memory(SMALL_REQUEST), logged=Logged("the job"))],
        misses=[out_of_memory(SMALL_REQUEST)],
    ),
    "memory.gpu-too-small": Examples(
        matches=[out_of_memory(SMALL_REQUEST), out_of_memory(IN_CONTAINER)],
        misses=[runtime_error(f"the server answered 500: CUDA out of memory. {SMALL_REQUEST}")],
    ),
    "memory.gpu-full": Examples(
        matches=[out_of_memory("Tried to allocate more than 1EB memory.")],
        misses=[
            error("ValueError", "batch size 512 would cause CUDA out of memory"),
            error("ray.exceptions.OutOfMemoryError", "Task was killed: the node is low on memory"),
        ],
    ),
    "memory.gpu-outside-torch": Examples(
        matches=[
            cuda_error("out of memory"),
            runtime_error("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate()`"),
            nccl_error("ncclUnhandledCudaError", "Cuda failure 2 'out of memory'"),
        ],
        misses=[runtime_error("the judge model failed with CUDA error: out of memory")],
    ),
    "errors.gpu-ecc": Examples(
        matches=[cuda_error("uncorrectable ECC error encountered")],
        misses=[error("AssertionError", "expected no uncorrectable ECC error in the node's log")],
    ),
    "errors.gpu-link": Examples(
        matches=[cuda_error("uncorrectable NVLink error detected during the execution")],
        misses=[error("KeyError", "'uncorrectable NVLink error'")],
    ),
    "errors.gpu-peer-access": Examples(
        matches=[cuda_error("Invalid access of peer GPU memory over nvlink or a hardware error")],
        misses=[runtime_error("slow copy: not over nvlink or a hardware error")],
    ),
    "errors.gpu-lost": Examples(
        matches=[
            error("pynvml.NVMLError_GpuIsLost pynvml.NVMLError"),
            nccl_error("ncclSystemError", "nvmlDeviceGetHandleByIndex(3) failed: GPU is lost"),
        ],
        misses=[runtime_error("the cache on the GPU is lost after empty_cache()")],
    ),
    "errors.gpu-assert": Examples(
        matches=[
            cuda_error("device-side assert triggered"),
            runtime_error("Triton Error [CUDA]: device-side assert triggered"),
        ],
        misses=[error("ValueError", "label 10 would get a device-side assert triggered")],
    ),
    "errors.gpu-bad-access": Examples(
        matches=[cuda_error("an illegal memory access was encountered")],
        misses=[error("ValueError", "misaligned address 0x3 in the shard's index")],
    ),
    "errors.gpu-unspecified": Examples(
        matches=[
            cuda_error("unspecified launch failure"),
            runtime_error("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"),
        ],
        misses=[runtime_error("sbatch: unspecified launch failure")],
    ),
    "errors.gpu-choice": Examples(
        matches=[
            cuda_error("invalid device ordinal"),
            nccl_error("ncclInvalidUsage", "Duplicate GPU detected : rank 0 and rank 1 both on"),
            nccl_error("ncclInvalidUsage", "Multiple Ranks are using the same GPU/Partition."),
        ],
        misses=[error("ValueError", "Duplicate GPU detected in --devices")],
    ),
    "errors.file-size-limit": Examples(
        matches=[
            os_error(errno.EFBIG, disk=AT_LIMIT),
            runtime_error(IOSTREAM, SAVE, disk=AT_LIMIT),
        ],
        misses=[error("ValueError", "File too large to upload", disk=AT_LIMIT)],
    ),
    "errors.file-too-large": Examples(
        matches=[os_error(errno.EFBIG, disk=ROOMY)],
        misses=[error("OSError", "413 Client Error: File too large")],
    ),
    "errors.disk-quota": Examples(
        matches=[os_error(errno.EDQUOT, disk=ROOMY)],
        misses=[
            runtime_error("429 Too Many Requests: API quota exceeded", disk=FULL),
            error("requests.HTTPError OSError", "507 Server Error: Disk quota exceeded"),
        ],
    ),
    "errors.no-inodes": Examples(
        matches=[os_error(errno.ENOSPC, disk=replace(ROOMY, free_inodes=0))],
        misses=[os_error(errno.ENOSPC, disk=replace(FULL, total_inodes=0, free_inodes=0))],
    ),
    "errors.disk-full": Examples(
        matches=[
            os_error(errno.ENOSPC, disk=FULL),
            runtime_error(UNEXPECTED_POS, disk=FULL),
            runtime_error(IOSTREAM, SAVE, disk=FULL),
        ],
        misses=[
            error("ValueError", "unexpected pos_embed shape (1, 197, 768)", disk=FULL),
            runtime_error(IOSTREAM, "torch.serialization.load_tensor", disk=FULL),
        ],
    ),
    "errors.no-space": Examples(
        matches=[os_error(errno.ENOSPC), os_error(errno.ENOSPC, disk=ROOMY)],
        misses=[runtime_error("No space left in the replay buffer")],
    ),
    "errors.write-refused": Examples(
        matches=[runtime_error(UNEXPECTED_POS), runtime_error(IOSTREAM, SAVE, disk=ROOMY)],
        misses=[runtime_error("remote file write failed: 403")],
    ),
    "errors.tensors-hold-files": Examples(
        matches=[
            runtime_error(
                "received 0 items of ancdata", open_files=OpenFiles(1024, 4096, "shared memory", 1)
            )
        ],
        misses=[os_error(errno.EMFILE, open_files=OpenFiles(1024, 4096, "socket", 1))],
    ),
    "errors.too-many-files": Examples(
        matches=[os_error(errno.EMFILE)],
        misses=[os_error(errno.ENFILE), runtime_error("503: Too many open files on the server")],
    ),
    "errors.port-taken-by-parent": Examples(
        matches=[
            error(
                "OSError",
                "[Errno 98] Address already in use",
                "multiprocessing.spawn._fixup_main_from_path",
                errno=errno.EADDRINUSE,
            )
        ],
        misses=[runtime_error("no such file", "multiprocessing.spawn._fixup_main_from_path")],
    ),
    "errors.port-in-use": Examples(
        matches=[
            os_error(errno.EADDRINUSE),
            dist_error(
                "DistNetworkError",
                "The server socket has failed to listen on any local network address. port: 33165, "
                "useIpv6: false, code: -98, name: EADDRINUSE, message: address already in use",
            ),
        ],
        misses=[error("ValueError", "email address already in use")],
    ),
    "errors.used-before-fork": Examples(
        matches=[
            runtime_error("Cannot re-initialize CUDA in forked subprocess. To use CUDA with"),
            runtime_error("This class is not fork-safe", "fsspec.asyn.loop"),
        ],
        misses=[runtime_error("fork-based multiprocessing is required for this dataset")],
    ),
    "errors.garbled-in-worker": Examples(
        matches=[error("zipfile.BadZipFile", "Bad CRC-32 for file 'a.npy'", is_worker=True)],
        misses=[
            error("zipfile.BadZipFile", "Bad CRC-32 for file 'a.npy'"),
            error("ValueError", "Bad CRC-32 in record 7", is_worker=True),
        ],
    ),
    "errors.child-of-daemon": Examples(
        matches=[
            error(
                "AssertionError",
                "daemonic processes are not allowed to have children",
                "multiprocessing.process.start",
            )
        ],
        misses=[
            error("AssertionError", "cannot start a process twice", "multiprocessing.process.start")
        ],
    ),
    "errors.no-main-guard": Examples(
        matches=[runtime_error("...", "multiprocessing.spawn._check_not_importing_main")],
        misses=[runtime_error("wait until the server has finished its bootstrapping phase")],
    ),
    "errors.defined-under-main-guard": Examples(
        matches=[error("AttributeError", "Can't get attribute 'f' on <module '__mp_main__' from")],
        misses=[error("AttributeError", "Can't get attribute 'Net' on <module '__main__' from")],
    ),
    "errors.unpicklable": Examples(
        matches=[error("TypeError", "cannot pickle '_thread.lock' object")],
        misses=[error("ValueError", "Cannot pickle the cache: set allow_pickle=True")],
    ),
    "errors.ddp-unused-parameters": Examples(
        matches=[runtime_error(UNUSED)],
        misses=[error("AssertionError", "3 parameters that were not used in producing the loss")],
    ),
    "errors.lightning-unused-parameters": Examples(
        matches=[runtime_error(LIGHTNINGS_UNUSED)],
        misses=[runtime_error("It looks like your LightningModule has no training_step")],
    ),
    "errors.ddp-ready-twice": Examples(
        matches=[runtime_error("Expected to mark a variable ready only once. This error is")],
        misses=[error("AssertionError", "Expected to mark a variable ready only once")],
    ),
    "errors.ddp-different-models": Examples(
        matches=[
            runtime_error("DDP expects same model across all ranks, but Rank 0 has 2 params"),
            runtime_error(
                "[1]: params[0] in this process with sizes [3, 2] appears not to match sizes of "
                "the same param in process 0."
            ),
        ],
        misses=[runtime_error("the mask appears not to match sizes of the same image")],
    ),
    "errors.uneven-items": Examples(
        matches=[runtime_error(UNEVEN, COLLATE)],
        misses=[runtime_error(UNEVEN)],  # The model's own torch.stack() has nothing to do with it.
    ),
    "errors.unbatchable-item": Examples(
        matches=[error("TypeError", "default_collate: batch must contain tensors", COLLATE)],
        misses=[error("TypeError", "'NoneType' object is not subscriptable", COLLATE)],
    ),
    "errors.batch-of-one": Examples(
        matches=[error("ValueError", ONE_VALUE, "torch.nn.functional._verify_batch_size")],
        misses=[
            error("ValueError", ONE_VALUE, "torch.nn.functional.group_norm"),
            error("ValueError", ONE_PIXEL, "torch.nn.functional._verify_spatial_size"),
        ],
    ),
    "errors.ranks-race-for-path": Examples(
        matches=[
            at_a_path(errno.ENOENT, "shutil.rmtree(folder)"),
            at_a_path(errno.ENOTEMPTY, "shutil.rmtree(folder)"),
            at_a_path(errno.ENOENT, "os.replace(partial, final)"),
            at_a_path(errno.EEXIST, "folder.mkdir()"),
        ],
        misses=[
            at_a_path(errno.ENOENT, "shutil.rmtree(folder)", world=1),
            at_a_path(errno.ENOENT, "shutil.rmtree(folder)", Block("if", 6, 7, 7, "main", True)),
            at_a_path(errno.ENOENT, "shutil.rmtree(folders[rank])"),
            at_a_path(errno.ENOENT, "folder.mkdir()"),  # Its parent is missing.
            at_a_path(errno.ENOENT, "open(name.replace('a', 'b'))"),
        ],
    ),
    "errors.more-than-weights": Examples(
        matches=[
            error(
                "_pickle.UnpicklingError",
                "Weights only load failed. This file can still be loaded, to do so you have two",
                "torch.serialization.load",
            ),
        ],
        misses=[
            # The file is no checkpoint at all, but a web page that was saved in its place.
            error(
                "_pickle.UnpicklingError",
                "Weights only load failed. In PyTorch 2.6, we changed the default value of the",
                "torch.serialization.load",
            ),
        ],
    ),
    "errors.incomplete-file": Examples(
        matches=[
            runtime_error("PytorchStreamReader failed reading zip archive: failed finding central"),
            error("EOFError", "Ran out of input"),
        ],
        misses=[
            # torch.jit.load was given a whole file of torch.save's.
            runtime_error("PytorchStreamReader failed locating file constants.pkl: file not found"),
            os_error(errno.EINVAL),
        ],
    ),
    "errors.recursion": Examples(
        matches=[recursion(*[USERS_LINE] * 40)],
        misses=[recursion(*[Frame("/env/lib/python3.11/copy.py", 9, "deepcopy")] * 40, USERS_LINE)],
    ),
    "errors.of-surroundings": Examples(
        matches=[
            error("ConnectionResetError", "[Errno 104] Connection reset by peer", errno=104),
            error("httpx.ReadTimeout httpx.HTTPError"),
            runtime_error("429 Too Many Requests: API quota exceeded"),
        ],
        misses=[
            error("KeyError", "'timeout'"),
            error("ValueError", "timeout must be positive"),
            runtime_error("the skip connection has 64 channels"),
            error("FileNotFoundError", "[Errno 2] No such file or directory", errno=2),
        ],
    ),
    "errors.bug": Examples(
        matches=[error("ValueError", "unexpected pos_embed shape (1, 197, 768)")],
        misses=[error("MemoryError")],
    ),
    "echoes.signal": Examples(
        matches=[error("torch.distributed.elastic.multiprocessing.api.SignalException")],
        misses=[error("audio.SignalException", "the signal is silent")],
    ),
    "echoes.launcher": Examples(
        matches=[error("torch.multiprocessing.spawn.ProcessExitedException")],
        misses=[error("__main__.ChildFailedError")],
    ),
    "echoes.lost-rank": Examples(
        matches=[
            gloo_error("Connection closed by peer [127.0.0.1]:50334. This is typically caused"),
            gloo_error("Read error [127.0.0.1]:50334: Connection reset by peer"),
            nccl_error("ncclRemoteError", "socketProgress: Connection closed by remote peer"),
            dist_error("DistNetworkError", "Failed to recv, got 0 bytes."),
            runtime_error("NCCL communicator was aborted after a previous error"),
        ],
        misses=[
            runtime_error("upload failed: Connection reset by peer"),
            error("ConnectionResetError", "[Errno 104] Connection reset by peer", errno=104),
        ],
    ),
    "echoes.rank-timeout": Examples(
        matches=[
            gloo_error("Timed out waiting 2000ms for recv operation to complete"),
            runtime_error("[Rank 0]: Ranks 1 failed to pass monitoredBarrier in 2000 ms"),
            dist_error("DistStoreError", "wait timeout after 200ms, keys: /a"),
            dist_error("DistBackendError", "Operation timed out after 600000 ms"),
        ],
        misses=[
            runtime_error("Backend nccl does not support monitoredBarrier, only GLOO supports"),
            error("TimeoutError", "Timed out waiting 500ms for the simulator"),
            runtime_error("Operation timed out after 30000 milliseconds with 0 bytes received"),
        ],
    ),
    "echoes.batch-timeout": Examples(
        matches=[runtime_error("DataLoader timed out after 5 seconds", LOADER)],
        misses=[error("ValueError", "the last run's DataLoader timed out after 5 seconds")],
    ),
    "echoes.lost-worker": Examples(
        matches=[runtime_error("DataLoader worker (pid(s) 71) exited unexpectedly", LOADER)],
        misses=[error("ValueError", "bad sample in DataLoader worker (pid 71)")],
    ),
    "echoes.lost-pinning-thread": Examples(
        matches=[runtime_error("Pin memory thread exited unexpectedly", LOADER)],
        misses=[runtime_error("Pin memory thread exited unexpectedly")],
    ),
    "echoes.child-failed": Examples(
        matches=[error("concurrent.futures.process.BrokenProcessPool RuntimeError")],
        misses=[error("__main__.CalledProcessErrorCount")],
    ),
    "echoes.no-result": Examples(
        matches=[
            error("_queue.Empty", "", "multiprocess.queues.get"),
            error("TimeoutError", "", "concurrent.futures._base.result"),
        ],
        misses=[
            error("TimeoutError", "timed out", "socket.readinto"),
            error("__main__.EmptyBatch"),
        ],
    ),
    "echoes.lost-process": Examples(
        matches=[error("EOFError", "", "multiprocessing.connection._recv")],
        misses=[error("EOFError", "Compressed file ended", "gzip.read")],
    ),
    "errors.item-lacks-descriptor": Examples(
        matches=[os_error(errno.EMFILE), error("OSError", "24 Too many open files")],
        misses=[error("ValueError", "Too many open files in this shard")],
    ),
    "errors.item-requires-grad": Examples(
        matches=[runtime_error(NO_GRAD)],
        misses=[error("AttributeError", "'Batch' object has no attribute 'requires_grad'")],
    ),
    "errors.item-unpicklable": Examples(
        matches=[error("AttributeError", "Can't pickle local object 'main.<locals>.<lambda>'")],
        misses=[error("FileNotFoundError", "[Errno 2] No such file or directory: 'a.pickle'")],
    ),
    "errors.result-not-rebuilt": Examples(
        matches=[error("TypeError", "BadRow.__init__() missing 1 required positional argument")],
        misses=[error("ValueError", "Reader.__init__() got an empty path")],
    ),
}
