"""The ways that Python waits, each stuck for real. `# culprit` marks the lines to blame."""

import re
import textwrap

import pytest
from harness import explanation, marked_lines

PRELUDE = """\
import asyncio, concurrent.futures as cf, ctypes, fcntl, logging, multiprocessing, os, queue
import signal, socket, subprocess, sys, threading, time, weakref
import hangwatch
mp = multiprocessing.get_context("fork")
def background(target, *args):
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread
def chatter():
    while True:
        print("still here", file=sys.stderr)
        time.sleep(0.2)
hangwatch.beat()
"""

# name: (kind, pattern in the explanation, source)
PROVABLE = {
    "locks in two orders, beside a chatty thread": (
        "lock-deadlock",
        "same order",
        """
        background(chatter)
        locks, both = [threading.Lock(), threading.Lock()], threading.Barrier(2)
        def transfer(source, target):
            with locks[source]:
                both.wait()
                with locks[target]:  # culprit
                    pass
        background(transfer, 0, 1)
        transfer(1, 0)
        """,
    ),
    "a lock taken twice, beside a busy pool and a signal that only the stuck thread could send": (
        "lock-deadlock",
        "already holds",
        """
        background(chatter)
        pool, lock = cf.ProcessPoolExecutor(1, mp), threading.Lock()
        pool.submit(time.sleep, 600)
        with lock:
            with lock:  # culprit
                os.kill(os.getpid(), signal.SIGTERM)
        """,
    ),
    "a lock taken twice, which a chatty thread can reach but never releases": (
        "lock-deadlock",
        "already holds",
        """
        class Trainer:
            lock, stop = threading.Lock(), threading.Event()
            def log(self):
                while not self.stop.wait(0.5):
                    print("still here")
        background(Trainer().log)
        with Trainer.lock:
            with Trainer.lock:  # culprit
                pass
        """,
    ),
    "an RLock whose thread ended": (
        "lock-deadlock",
        "never released",
        """
        lock = threading.RLock()
        background(lock.acquire).join()
        with lock:  # culprit
            pass
        """,
    ),
    "a process lock whose holder was terminated": (
        "lock-deadlock",
        "ended by the job, with SIGTERM",
        """
        counter, taken = mp.Value("i"), mp.Event()
        def hold():
            with counter.get_lock():
                taken.set()
                time.sleep(600)
        child = mp.Process(target=hold)
        child.start(); taken.wait(); child.terminate(); child.join()
        with counter.get_lock():  # culprit
            pass
        """,
    ),
    "a file lock held across a join": (
        "lock-deadlock",
        r"cache\.lock",
        """
        def build():
            with open("cache.lock", "w") as file:
                fcntl.lockf(file, fcntl.LOCK_EX)  # culprit
        with open("cache.lock", "w") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            child = mp.Process(target=build)
            child.start(); child.join()
        """,
    ),
    "a lock held at the fork": (
        "fork-deadlock",
        r"held it at the fork at train\.py",
        """
        lock, taken = threading.Lock(), threading.Event()
        def hold():
            with lock:
                taken.set()
                time.sleep(1)
        def use():
            with lock:  # culprit
                pass
        background(hold); taken.wait()
        child = mp.Process(target=use)
        child.start(); child.join()
        """,
    ),
    "join before drain": (
        "queue-join",
        "Drain",
        """
        results = mp.Queue()
        child = mp.Process(target=results.put, args=(bytes(1 << 20),))
        child.start()
        child.join()  # culprit
        results.get()
        """,
    ),
    "a skipped task_done, beside a chatty thread": (
        "queue-join",
        "1 still unfinished",
        """
        background(chatter)
        tasks = queue.Queue()
        def consume():
            while True:
                if tasks.get():
                    tasks.task_done()
        background(consume)
        tasks.put(1); tasks.put(0)
        tasks.join()  # culprit
        """,
    ),
    "a producer that died": (
        "queue-starved",
        "KeyError: missing",
        """
        items = queue.SimpleQueue()
        def produce():
            items.put({}["missing"])  # culprit
        background(produce)
        items.get()
        """,
    ),
    "a task that waits for its own pool": (
        "queue-starved",
        "same pool",
        """
        pool = cf.ThreadPoolExecutor(1)
        def outer():
            return pool.submit(int).result()  # culprit
        pool.submit(outer).result()
        """,
    ),
    "a pool worker that exited": (
        "queue-starved",
        "exited with status 3",
        """
        with mp.Pool(2) as pool:
            pool.apply(os._exit, (3,))  # culprit
        """,
    ),
    "wait before read": (
        "pipe-full",
        "communicate",
        """
        child = subprocess.Popen(["head", "-c1000000", "/dev/zero"], stdout=subprocess.PIPE)
        child.wait()  # culprit
        """,
    ),
    "a thread that outlives the work": (
        "exit-hang",
        "daemon",
        """
        lines = queue.Queue()
        def write():
            while True:
                lines.get()  # culprit
        threading.Thread(target=write).start()
        """,
    ),
    "an asyncio lock taken twice": (
        "lock-deadlock",
        "already holds",
        """
        async def refresh(lock):
            async with lock:  # culprit
                pass
        async def fetch(lock):
            async with lock:
                await refresh(lock)
        async def main():
            await asyncio.gather(fetch(asyncio.Lock()))
        asyncio.run(main())
        """,
    ),
}

UNPROVABLE = {
    "a deadlock with a timeout of the user's own": (
        "lock-deadlock",
        "already holds",
        """
        lock = threading.Lock()
        with lock:
            lock.acquire(timeout=600)  # culprit
        """,
    ),
    "a logging handler that blocks": (
        "io-stall",
        "FIFO",
        """
        os.mkfifo("sink")
        entered = threading.Event()
        class Remote(logging.Handler):
            def emit(self, record):
                entered.set()
                open("sink", "w")  # culprit
        logging.root.addHandler(Remote())
        background(logging.error, "first"); entered.wait()
        logging.error("second")
        """,
    ),
    "a server that never answers": (
        "io-stall",
        r"127\.0\.0\.1:\d+",
        """
        server = socket.create_server(("127.0.0.1", 0))
        socket.create_connection(server.getsockname(), timeout=600).recv(1)  # culprit
        """,
    ),
    "an asyncio stream that never answers": (
        "io-stall",
        r"127\.0\.0\.1:\d+",
        """
        server = socket.create_server(("127.0.0.1", 0))
        async def main():
            reader, writer = await asyncio.open_connection(*server.getsockname())
            await reader.read(1)  # culprit
        asyncio.run(main())
        """,
    ),
    "an executor used after a fork": (
        "fork-deadlock",
        "did not survive the fork",
        """
        pool = cf.ThreadPoolExecutor(1)
        pool.submit(int).result()
        def use():
            pool.submit(int).result()  # culprit
        child = mp.Process(target=use)
        child.start(); child.join()
        """,
    ),
    "a poll that starts a program each time": (
        "busy-loop",
        "polls",
        """
        while subprocess.call(["test", "-e", "ready"]):  # culprit
            time.sleep(0.3)  # culprit
        """,
    ),
    "a retry that spins": (
        "busy-loop",
        "bound this loop",
        """
        while not os.path.exists("ready"): pass  # culprit
        """,
    ),
    "native code that holds the GIL": (
        "busy-loop",
        "holds the GIL",
        """
        import re
        background(chatter)
        re.fullmatch(r"(a+)+b", "a" * 99)  # culprit
        """,
    ),
    "a stopped child": (
        "stopped",
        "kill -CONT",
        """
        def pause():
            os.kill(os.getpid(), signal.SIGSTOP)  # culprit
        child = mp.Process(target=pause)
        child.start(); child.join()
        """,
    ),
    "a prompt that nobody can answer": (
        "stopped",
        "prompt",
        """
        os.dup2(os.pipe()[0], 0)
        input("continue? ")  # culprit
        """,
    ),
    "a manager's lock taken twice": (
        "lock-deadlock",
        "manager's lock",
        """
        lock = mp.Manager().Lock()
        with lock:
            with lock:  # culprit
                pass
        """,
    ),
    "an exit handler that joins an endless thread": (
        "exit-hang",
        "from exiting",
        """
        import atexit
        def flush():
            while True: time.sleep(0.2)  # culprit
        atexit.register(background(flush).join)
        """,
    ),
    "a long sleep": ("stall", "sleeps", "time.sleep(600)  # culprit"),
}

# Each takes a few seconds with no step, under --timeout 2. `work()` is the cause of the delay.
HEALTHY = {
    "a lock held by a thread that works": """
        lock, taken = threading.Lock(), threading.Event()
        def hold():
            with lock:
                taken.set()
                work()
        background(hold); taken.wait()
        with lock:
            pass
    """,
    "a lock that another thread releases": """
        gate = threading.Lock()
        background(lambda: (work(), gate.release()))
        with gate:
            gate.acquire()
    """,
    "a producer that is slow": """
        items = mp.Queue()
        mp.Process(target=lambda: items.put(work())).start()
        items.get()
    """,
    "a barrier with a process that works": """
        both = mp.Barrier(2)
        mp.Process(target=lambda: (work(), both.wait())).start()
        both.wait()
    """,
    "a manager's queue with a slow producer": """
        manager = mp.Manager()
        items = manager.Queue()
        child = mp.Process(target=lambda: items.put(work()))
        child.start(); items.get(); child.join()
    """,
    "training by hand that mostly sleeps": """
        class loss: backward = int
        for _ in range(60):
            loss.backward()
            time.sleep(0.1)
    """,
    "a pool at work": """
        with cf.ProcessPoolExecutor(1, mp) as pool:
            pool.submit(work).result()
    """,
    "a poll for a child that works": """
        child = mp.Process(target=work)
        child.start()
        while child.is_alive():
            time.sleep(0.2)
    """,
    "short-lived children": """
        busy = "sh -c 'n=0; while [ $n -lt 9000 ]; do n=$((n+1)); done'"
        subprocess.run(f"end=$(($(date +%s)+6)); while [ $(date +%s) -lt $end ]; do {busy}; done",
                       shell=True)
    """,
    "a trickling download into memory": """
        server = socket.create_server(("127.0.0.1", 0))
        link = socket.create_connection(server.getsockname())
        def serve():
            with server.accept()[0] as peer:
                for _ in range(15):
                    peer.send(bytes(100))
                    time.sleep(0.4)
        background(serve)
        link.recv(1500, socket.MSG_WAITALL)
    """,
    "a file that grows slowly": """
        with open("export.bin", "wb", buffering=0) as file:
            for _ in range(15):
                file.write(bytes(100))
                time.sleep(0.4)
    """,
    "a phase": """
        with hangwatch.phase("warm-up", timeout="1h"):
            time.sleep(6)
    """,
    "a deadlock among bystanders": """
        lock = threading.Lock()
        background(lambda: (lock.acquire(), lock.acquire()))
        for _ in range(60):
            hangwatch.beat()
            time.sleep(0.1)
    """,
}
WORK = """
def work():
    deadline = time.monotonic() + 6
    while time.monotonic() < deadline:
        pass
"""

# With no option set, each waits idly for longer than a proof takes.
PATIENT = {
    "an evaluator that sleeps between checkpoints": "time.sleep(13)",
    "a lock that a timer releases": """
        gate = threading.Lock()
        threading.Timer(13, gate.release).start()
        with gate:
            gate.acquire()
    """,
    "an event that a signal handler sets": """
        woken = threading.Event()
        signal.signal(signal.SIGALRM, lambda *_: woken.set())
        signal.alarm(13)
        woken.wait()
    """,
    "a driver with a timeout around a deadlocked trial": """
        def trial():
            hangwatch.beat()
            lock = threading.Lock()
            with lock:
                with lock:
                    pass
        child = mp.Process(target=trial)
        child.start(); child.join(13); child.kill()
    """,
    "a deadlock under an alarm": """
        signal.signal(signal.SIGALRM, lambda *_: sys.exit())
        signal.alarm(13)
        lock = threading.Lock()
        with lock:
            with lock:
                pass
    """,
    "a timer that kills a deadlocked child": """
        def stuck():
            lock = threading.Lock()
            with lock:
                with lock:
                    pass
        child = mp.Process(target=stuck)
        child.start()
        threading.Timer(13, child.kill).start()
        child.join()
    """,
    "a timer that kills a deadlocked child by its pid": """
        def stuck():
            lock = threading.Lock()
            with lock:
                with lock:
                    pass
        child = mp.Process(target=stuck)
        child.start()
        threading.Timer(13, os.kill, (child.pid, signal.SIGKILL)).start()
        child.join()
    """,
    "a thread that interrupts a deadlock": """
        def give_up():
            time.sleep(13)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR2)
        signal.signal(signal.SIGUSR2, lambda *_: sys.exit())
        background(give_up)
        lock = threading.Lock()
        with lock:
            with lock:
                pass
    """,
    "a semaphore that the callback of a pool's task releases": """
        slots = threading.Semaphore(1)
        with cf.ProcessPoolExecutor(1, mp) as pool:
            for seconds in (13, 0):
                slots.acquire()
                pool.submit(time.sleep, seconds).add_done_callback(lambda _: slots.release())
    """,
    "a held lock that the callback of a pool's task releases": """
        gate = threading.Lock()
        with cf.ProcessPoolExecutor(1, mp) as pool, gate:
            pool.submit(time.sleep, 13).add_done_callback(lambda _: gate.release())
            gate.acquire()
    """,
    "a pipe that a signal wakes": """
        reading, writing = os.pipe2(0)
        os.set_blocking(writing, False)
        signal.set_wakeup_fd(writing)
        signal.signal(signal.SIGUSR1, lambda *_: None)
        subprocess.Popen(f"sleep 13; kill -USR1 {os.getpid()}", shell=True)
        os.read(reading, 1)
    """,
    "a file lock whose holder sleeps": """
        holder = subprocess.Popen("flock f sh -c 'echo; sleep 13'", shell=True, stdout=-1)
        holder.stdout.readline()
        fcntl.flock(file := open("f"), fcntl.LOCK_EX)
    """,
    "a queue fed from a socket": """
        items, (ours, theirs) = queue.Queue(), socket.socketpair()
        subprocess.Popen("sleep 13; echo", shell=True, stdout=theirs)
        background(lambda: items.put(ours.recv(1)))
        items.get()
    """,
    "a held lock that a signal handler releases": """
        gate = threading.Lock()
        signal.signal(signal.SIGUSR1, lambda *_: gate.release())
        os.system(f"(sleep 13; kill -USR1 {os.getpid()}) &")
        with gate:
            gate.acquire()
    """,
    "a queue that the signal handler of a waiting child feeds": """
        answers, questions = mp.Queue(), mp.Queue()
        def serve():
            signal.signal(signal.SIGUSR1, lambda *_: answers.put(1))
            os.system(f"(sleep 13; kill -USR1 {os.getpid()}) &")
            questions.get()
        mp.Process(target=serve, daemon=True).start()
        answers.get()
    """,
    "a child that interrupts its parent's deadlock": """
        def give_up():
            time.sleep(13)
            os.kill(os.getppid(), signal.SIGUSR2)
        signal.signal(signal.SIGUSR2, lambda *_: sys.exit())
        mp.Process(target=give_up).start()
        lock = threading.Lock()
        with lock:
            with lock:
                pass
    """,
}

# The main thread and a service's idle thread seem to wait for each other, but a third party will
# set the event by a way that is hard to see.
SERVICE = """
class Service:
    def __init__(self):
        self.ready, self.jobs = threading.Event(), queue.Queue()
        background(self.serve)
    def serve(self):
        self.jobs.get()
def tick_then(action):
    for _ in range(13):
        time.sleep(1)
    action()
service = Service()
{}
service.ready.wait()
"""
HIDDEN_SETTERS = {
    "a weak reference": "background(tick_then, lambda to=weakref.ref(service): to().ready.set())",
    "a weak proxy": "background(tick_then, lambda to=weakref.proxy(service): to.ready.set())",
    "an import inside a function": """
        open("registry.py", "w").close()
        import registry as _registry
        _registry.current = service
        def announce():
            from registry import current
            current.ready.set()
        background(tick_then, announce)
    """,
    "a sleeper that calls into a library": """
        logging.getLogger().addFilter(lambda record: service.ready.set())
        background(lambda: (time.sleep(13), logging.warning("done")))
    """,
    "a native thread": """
        libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
        callback = ctypes.CFUNCTYPE(None)(service.ready.set)
        on_a_thread = (ctypes.c_long * 8)(0, 2 << 32, ctypes.cast(callback, ctypes.c_void_p).value)
        assert libc.timer_create(time.CLOCK_MONOTONIC, on_a_thread, ctypes.byref(timer)) == 0
        assert libc.timer_settime(timer, 0, (ctypes.c_long * 4)(0, 0, 13, 0), None) == 0
    """,
}


def check_verdict(sandbox, case, *flags):
    kind, pattern, body = case
    source = PRELUDE + textwrap.dedent(body)
    job = sandbox.run(source, "--grace=1", *flags)
    assert job.wait() == 124, job.output
    verdict = job.verdict()
    assert verdict["kind"] == kind, job.output
    assert verdict["culprit"]["line"] in marked_lines(source), job.output
    assert re.search(pattern, explanation(verdict)), job.output
    assert sandbox.processes() == []
    return verdict


@pytest.mark.parametrize("name", PROVABLE)
def test_proven_with_no_option(sandbox, name):
    assert check_verdict(sandbox, PROVABLE[name])["certainty"] == "proven"


@pytest.mark.parametrize("name", UNPROVABLE)
def test_named_at_the_timeout(sandbox, name):
    verdict = check_verdict(sandbox, UNPROVABLE[name], "--timeout=2", "--busy-timeout=6")
    assert verdict["certainty"] == "likely"


@pytest.mark.parametrize("name", HEALTHY)
def test_work_is_no_stall(sandbox, name):
    job = sandbox.run(PRELUDE + WORK + textwrap.dedent(HEALTHY[name]), "--timeout=2")
    assert (job.wait(), job.output) == (0, "")


@pytest.mark.parametrize("name", PATIENT)
def test_a_wait_that_can_end_is_no_proof(sandbox, name):
    job = sandbox.run(PRELUDE + textwrap.dedent(PATIENT[name]))
    assert (job.wait(), job.output) == (0, "")


@pytest.mark.parametrize("name", HIDDEN_SETTERS)
def test_a_setter_that_is_hard_to_see_spoils_the_proof(sandbox, name):
    job = sandbox.run(PRELUDE + SERVICE.format(textwrap.dedent(HIDDEN_SETTERS[name])))
    assert (job.wait(), job.output) == (0, "")


def test_with_no_setter_that_wait_is_proven(sandbox):
    job = sandbox.run(PRELUDE + SERVICE.format("background(chatter)"), "--grace=1")
    assert (job.wait(), job.verdict()["certainty"]) == (124, "proven")


def test_one_stuck_trial_of_a_sweep_is_only_a_warning(sandbox):
    source = """
        def trial():
            hangwatch.beat()
            lock = threading.Lock()
            with lock, lock:
                pass
        mp.Process(target=trial, daemon=True).start()
        while not os.path.exists("done"):
            hangwatch.beat()
            time.sleep(0.05)
    """
    job = sandbox.run(PRELUDE + textwrap.dedent(source), "--timeout=2")
    job.wait_for("warning: stuck, while others still step")
    (sandbox.folder / "done").touch()
    assert job.wait() == 0
    report = job.report()
    assert (report["verdict"], report["warnings"][0]["kind"]) == (None, "lock-deadlock")


def test_a_spawned_child_that_hangs_is_not_taken_to_be_exiting(sandbox):
    source = """
        def train():
            time.sleep(600)
        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=train)
            child.start(); child.join()
    """
    job = sandbox.run(PRELUDE + textwrap.dedent(source), "--timeout=2", "--grace=1")
    assert (job.wait(), job.verdict()["kind"]) == (124, "stall")


def test_a_phase_has_its_own_limit(sandbox):
    source = 'with hangwatch.phase("load", timeout=2):\n    time.sleep(600)'
    assert sandbox.run(PRELUDE + source, "--timeout=1h").wait() == 124
