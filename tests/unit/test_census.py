"""When a census is taken, and what is made of it. The walks here are made up."""

import ast
import random
import textwrap
from dataclasses import replace
from types import SimpleNamespace

import memory_simulator
import pytest
from memory_simulator import MB, TRAINER

from hangwatch import wire
from hangwatch.capture.python import filling
from hangwatch.diagnose import growing_processes, grows_on_gpu
from hangwatch.diagnose.finding import Finding, Suspect
from hangwatch.diagnose.memory import (
    explain_kill,
    find_lasting_leak,
    forecast,
    gpu,
    holder_words,
    holders,
    with_census,
)
from hangwatch.diagnose.slowdowns.causes import PILING_UP
from hangwatch.diagnose.verdict import verdict_of, warning_of
from hangwatch.inside.census import ledger
from hangwatch.model.evidence import (
    Death,
    Evidence,
    Holder,
    Memory,
    MemorySample,
    Notice,
    Progress,
    StepHistory,
    Usage,
)
from hangwatch.model.frame import Frame
from hangwatch.model.growth import Census, Point, Series, Walk
from hangwatch.model.role import Role
from hangwatch.model.snapshot import Site
from hangwatch.render import screen
from hangwatch.supervise import censuses

LINE = Frame("train.py", 53, "validation_step")


def census_of(walks, *holders_):
    """Each holder is the fields of a series, and its items and bytes for each MB of growth."""
    series = []
    for fields in holders_:
        fields = {"kind": "container", "path": "kept", "type": "list", "name": "kept"} | fields
        items = fields.pop("items_per_mb", 1)
        share = fields.pop("share", 1.0)
        grown = [max(walk.memory, walk.gpu) - 200 * MB for walk in walks]
        points = [
            Point(walk.at, int(items * size / MB), int(share * size))
            for walk, size in zip(walks, grown, strict=True)
        ]
        series.append(Series(points=tuple(points), **fields))
    return Census(TRAINER, "python train.py", tuple(walks), tuple(series))


def even_walks(count=5, **fields):
    return [Walk(10.0 * n, 100 * n, (250 + 50 * n) * MB, **fields) for n in range(count)]


def native_walks(count=5):
    walks = even_walks(count, is_whole=True, malloc_free=0)
    return [replace(walk, malloc_used=walk.memory) for walk in walks]


@pytest.mark.parametrize("seed", range(20))
def test_what_weighs_little_is_never_named_however_it_grows(seed):
    dice = random.Random(seed)
    light = [
        {"path": f"list_{n}", "share": dice.uniform(0, 0.06), "items_per_mb": dice.choice([1, 900])}
        for n in range(3)
    ]
    assert holders.of_host(census_of(native_walks(), *light)).kind == "native"
    named = holders.of_host(census_of(native_walks(), *light, {"share": dice.uniform(0.3, 1.2)}))
    assert (named.series.path, named.others) == ("kept", ())
    assert named.share <= 1


def test_growth_is_not_called_native_while_something_that_cannot_be_weighed_may_hold_it():
    walks = native_walks()
    census = census_of(walks, {"share": 0.0, "opaque": "Decoder"})
    assert holders.of_host(census).series.path == "kept"
    seen_late = replace(census.series[0], points=census.series[0].points[-2:])
    assert holders.of_host(replace(census, series=(seen_late,))) is None


def test_growth_is_not_called_native_unless_two_walks_reached_everything():
    walks = [replace(walk, is_whole=walk.steps == 100) for walk in native_walks()]
    assert holders.of_host(census_of(walks)) is None


@pytest.mark.parametrize(("blocks", "kind"), [(0, "native"), (450, None), (5000, "unreachable")])
def test_a_few_stray_objects_may_be_the_walks_own_and_name_nothing(blocks, kind):
    walks = [replace(walk, blocks=n * blocks) for n, walk in enumerate(native_walks())]
    holding = holders.of_host(census_of(walks))
    assert (holding and holding.kind) == kind


def test_free_bytes_that_grow_are_fragmentation_and_small_tensors_are_named_for_it():
    walks = [replace(walk, malloc_used=0, malloc_free=walk.memory) for walk in even_walks()]
    assert holders.of_host(census_of(walks, {"share": 0.001, "items": "float"})).series is None
    pinned = holders.of_host(census_of(walks, {"share": 0.001, "items": "Tensor"}))
    assert (pinned.kind, pinned.series.path) == ("fragmentation", "kept")


def evidence_of(memory, holder, ended=()):
    """Returns the evidence at the end of a record, with a census that began halfway."""
    samples = memory.samples[len(memory.samples) // 3 :]
    chosen = samples[:: max(1, len(samples) // 4)]
    walks = [Walk(one.at, one.steps, one.processes[0].anon) for one in chosen]
    memory = replace(memory, censuses=(census_of(walks, {"frame": LINE} | holder),))
    history = StepHistory(TRAINER, None, (), epochs_ended=ended)
    progress = Progress(histories=(history,))
    return Evidence("node", "peer", "", samples[-1].at, progress=progress, memory=memory)


def leak_until(share):
    *_, memory = memory_simulator.watch(lambda seconds: seconds / 1000, 1000 * share)
    return memory


def test_the_forecast_names_the_holder_unless_its_bound_fits():
    memory = leak_until(0.8)
    found = forecast(evidence_of(memory, {}))
    assert (found.growth.path, found.culprit.frame) == ("kept", LINE)
    assert found.headline.startswith("memory runs out in about")
    assert "lower that bound" in forecast(evidence_of(memory, {"bound": 5000})).advice
    assert forecast(evidence_of(memory, {"bound": 700})) is None


def test_where_the_census_finds_nothing_the_forecast_says_so_and_guesses_nothing():
    found = forecast(evidence_of(leak_until(0.8), {"share": 0.01}))
    assert (found.growth, found.culprit.frame) == (None, None)
    assert "a census found no Python object that grows" in found.advice


def shown(warning):
    return [text for text, _ in screen.of_warning(warning)]


@pytest.mark.parametrize("holder", [{}, {"share": 0.01}, None])
def test_a_forecast_begins_with_the_time_left_and_its_help_with_what_to_do(holder):
    evidence = evidence_of(leak_until(0.8), holder or {})
    if holder is None:
        evidence = replace(evidence, memory=replace(evidence.memory, censuses=()))
    warning = warning_of(forecast(evidence))
    assert "memory runs out in about" in shown(warning)[0]
    assert not warning.help.startswith("the limit")
    assert "the limit is" in "; ".join([warning.help, *warning.chain])


def test_a_warning_with_a_culprit_and_no_headline_begins_with_its_summary():
    warning = Notice("slowdown", "it slows", culprit=SimpleNamespace())
    assert shown(warning)[0] == "hangwatch: warning: it slows"


def test_gaps_in_the_heap_are_told_from_what_is_unexplained():
    def facts(free_share):
        walks = [replace(one, malloc_free=int(free_share * one.memory)) for one in even_walks()]
        return holder_words.facts(holders.of_host(census_of(walks, {"share": 0.6})))

    assert facts(0.35) == ["another 35% is gaps in the heap, which malloc keeps"]
    assert facts(0.0) == ["the census does not explain the other 40% of the growth"]


@pytest.mark.parametrize(("last_mb", "is_named"), [(320, True), (370, False)])
def test_two_more_figures_are_named_only_if_memory_grew_little_without_them(last_mb, is_named):
    walks = [Walk(10.0 * n, 100 * n, size * MB) for n, size in enumerate([250, 310, last_mb])]
    census = census_of(walks, {"kind": "figures"})
    points = tuple(Point(walk.at, count, 0) for walk, count in zip(walks, [2, 4, 4], strict=True))
    census = replace(census, series=(replace(census.series[0], points=points),))
    assert bool(holders.of_host(census)) == is_named


def test_a_census_in_which_figures_grew_is_not_said_to_have_found_nothing():
    figures = {"kind": "figures", "share": 0.0, "items_per_mb": 0.003}
    found = forecast(evidence_of(leak_until(0.8), figures))
    assert found.growth is None and "a census found no" not in found.advice


def test_growth_is_not_called_native_while_figures_are_left_open():
    census = census_of(native_walks(), {"kind": "figures", "share": 0.0, "items_per_mb": 0.0045})
    assert holders.of_host(census) is None


@pytest.mark.parametrize(
    ("used_by", "words"),
    [("wraps.module.Wrapper", "Wrapper of wraps uses `.kept`"), ("", "search your code")],
)
def test_the_owner_of_an_attribute_is_not_taken_for_the_one_that_fills_it(used_by, words):
    holder = {"held_as": "attribute", "owner": "Linear", "package": "torch", "used_by": used_by}
    advice = holder_words.advice(holders.of_host(census_of(even_walks(), holder)))
    assert words in advice and "torch" not in advice


def killed(memory):
    victim = Death(memory.samples[-1].at + 1, TRAINER, 1, "python train.py", position="step 40")
    return explain_kill(Evidence("node", "peer", "", victim.at, memory=memory), victim)


def test_growth_after_the_last_step_is_given_no_rate_a_step():
    *_, memory = memory_simulator.watch(lambda t: t / 100, 110, steps_at=lambda t: min(10 * t, 40))
    said = "; ".join(killed(memory).facts)
    assert "grew steadily" in said
    assert "a step" not in said and "a short rise" not in said


def test_the_headline_has_one_pair_of_brackets():
    (headline, _), *_ = screen.of_verdict(verdict_of(killed(leak_until(1.1))), None)
    assert headline == "hangwatch: oom-kill in `python train.py` (pid 7; step 40)"


@pytest.mark.parametrize(("call", "frame"), [("time.sleep", None), ("np.ones", LINE)])
def test_a_sampled_line_that_only_sleeps_is_not_blamed_for_memory(call, frame):
    holder = Holder(TRAINER, "python train.py", frame=LINE, site=Site(f"{call}(1)", calls=(call,)))
    assert killed(replace(leak_until(1.1), holders=(holder,))).culprit.frame == frame


def copying(seconds, mb_a_second=1):
    """Returns the record of four workers that copy pages. One of them is counted every 15 s."""
    workers = range(10, 14)
    counted = dict.fromkeys(workers, 10 * MB)
    samples = []
    for at in range(seconds):
        copied = (10 + mb_a_second * at) * MB
        if at % 15 == 0:
            counted[workers[at // 15 % 4]] = copied
        usages = [Usage(pid, size, copied=size) for pid, size in counted.items()]
        processes = (Usage(TRAINER, 500 * MB), *usages)
        samples.append(MemorySample(at, 500 * MB + 4 * copied, 0, 0, 1 + at, processes=processes))
    known = [Holder(pid, "python", worker=pid - 10, is_worker=True) for pid in workers]
    return Memory(
        1000 * MB, "a test", samples=tuple(samples), holders=(Holder(TRAINER, ""), *known)
    )


def test_workers_that_copy_take_a_census_though_their_pages_are_seldom_counted():
    assert growing_processes(copying(62)).keys() == {10, 11, 12, 13}
    assert growing_processes(copying(62, mb_a_second=0)) == {}


@pytest.mark.parametrize(("size", "path"), [(200 * MB, "self.records"), (MB, None)])
def test_one_walk_names_what_workers_copy_if_it_is_large_enough(size, path):
    largest = Series("container", "self.records", "list", (Point(50, 20_000, size),), frame=LINE)
    census = Census(10, walks=(Walk(50),), largest=largest, worker=0, is_worker=True)
    found = killed(replace(copying(114), censuses=(census,)))
    assert (found.growth and found.growth.path) == path
    assert found.culprit.frame == (path and LINE)


def test_what_workers_copy_is_shown_at_the_line_that_makes_it():
    source = "class Frames:\n  def __init__(self):\n    self.rows = []\n"
    trees = {"train.py": ast.parse(source + source.replace("Frames", "Other"))}
    series = Series("container", "", "list", (), name="rows", held_as="attribute", owner="Other")
    assert filling.find_origin(series, trees).frame.line == 6
    assert filling.find_origin(replace(series, owner="Subclass"), trees) is None


def test_with_room_to_spare_only_a_sure_leak_is_warned_of():
    memory = replace(leak_until(0.5), limit=100_000 * MB)
    epochs = (250.0, 300.0, 350.0)
    assert find_lasting_leak(evidence_of(memory, {})) is None
    assert find_lasting_leak(evidence_of(memory, {}, epochs[:1])) is None
    assert find_lasting_leak(evidence_of(memory, {"bound": 10**6}, epochs)) is None
    assert find_lasting_leak(evidence_of(memory, {"is_trimmed": True}, epochs)) is None
    assert find_lasting_leak(evidence_of(memory, {}, epochs)).growth.line == LINE.line
    assert find_lasting_leak(evidence_of(memory, {"kind": "hooks"})).growth.kind == "hooks"


def test_a_gpu_oom_gets_the_holder_on_that_device_and_keeps_its_own_line():
    walks = [replace(walk, gpu=walk.memory, memory=0) for walk in even_walks()]
    census = census_of(walks, {"device": "cuda:1", "frame": LINE}, {"path": "on_host"})
    raised_at = Frame("train.py", 9, "forward")
    oom = Finding(gpu.RULES[3], "it ran out", (Suspect(pid=TRAINER, frame=raised_at),))
    memory = replace(leak_until(0.02), censuses=(census,))
    found = with_census.of_gpu_oom(oom, [Evidence("node", "peer", "", 50.0, memory=memory)])
    assert (found.growth.path, found.growth.device) == ("kept", "cuda:1")
    assert "on cuda:1" in found.summary and "train.py:53" in found.summary
    assert found.culprit.frame == raised_at


def test_a_gpus_peak_must_keep_rising():
    assert grows_on_gpu([(2.0 * n, (900 + 20 * n) * MB) for n in range(10)])
    assert not grows_on_gpu([(2.0 * n, (900 + 200 * min(n, 3)) * MB) for n in range(10)])


def test_a_slowdown_is_put_down_to_hooks_or_to_what_its_line_goes_through():
    def cause(holder, source):
        site = SimpleNamespace(text=source)
        slow = Finding(PILING_UP, "it slows", (Suspect(pid=TRAINER, frame=LINE, site=site),))
        growth = with_census.of_slowdown(slow, [census_of(even_walks(), holder)]).growth
        return growth and growth.kind

    assert cause({"kind": "hooks"}, "model(batch)") == "hooks"
    assert cause({}, "mean = sum(self.kept) / n") == "container"
    assert cause({}, "model(batch)") is None


@pytest.mark.parametrize(("alike", "is_named"), [(2, True), (50, False)])
def test_two_walks_name_hooks_only_if_each_module_has_many(alike, is_named):
    census = census_of(even_walks(2), {"kind": "hooks", "alike": alike})
    assert bool(holders.of_slowing(census, "")) == is_named


class Reader:
    """Stands in for the job: each walk takes `COST_S`."""

    COST_S = 0.2
    is_busy = False
    misses = 0
    gpu = None

    def __init__(self, *_):
        self.census = None
        self.taken = 0
        self.costs_s = []

    def take(self, walk, may_go_far):
        walk = replace(walk, is_whole=may_go_far)
        walks = self.census.walks if self.census else ()
        self.census = Census(TRAINER, walks=(*walks, walk))
        self.taken += 1
        self.costs_s.append(self.COST_S)


class Tree(list):
    @property
    def members(self):
        return {member.pid: member for member in self}


def walks_of(monkeypatch, extra, seconds, limit=memory_simulator.LIMIT, others=()):
    monkeypatch.setattr(censuses, "CensusReader", Reader)
    pulse = SimpleNamespace(has_watchdog=True, slot=lambda _: None, cells=[0] * wire.HEADER_CELLS)
    stat = SimpleNamespace(forked=False)
    member = SimpleNamespace(pid=TRAINER, pulse=pulse, role=Role(), steps=1, stat=stat)
    taker = censuses.Censuses(Tree([member, *others]), object)
    for memory in memory_simulator.watch(extra, seconds):
        taker.review(replace(memory, limit=limit), memory.samples[-1].at)
    return [walk for census in taker.record() for walk in census.walks]


@pytest.mark.parametrize(("still_at", "is_kept"), [([4.5, 5.0, 5.5], True), ([6.0, 10.0], False)])
def test_a_holder_is_dropped_once_it_has_stood_still_for_longer_than_a_stair(still_at, is_kept):
    marks = ()
    for at, length in [(2.0, 5), (4.0, 7), *((at, 7) for at in still_at)]:
        marks = ledger._extended(marks, ledger.Mark(at, length, {}, 0), 1, True).marks
    assert marks[0].length == (5 if is_kept else 7)


def test_level_memory_takes_no_census(monkeypatch):
    assert walks_of(monkeypatch, lambda _: 0.3, 300) == []


def test_a_fast_leak_has_its_answer_before_the_kill(monkeypatch):
    assert len(walks_of(monkeypatch, lambda seconds: seconds / 12, 12)) >= 4


@pytest.mark.parametrize("is_forked", [False, True])
def test_a_parent_of_forks_walks_no_libraries_in_little_room(monkeypatch, is_forked):
    stat = SimpleNamespace(forked=is_forked)
    worker = SimpleNamespace(pid=TRAINER + 1, parent=TRAINER, pulse=None, stat=stat)
    walks = walks_of(monkeypatch, lambda seconds: seconds / 12, 12, others=[worker])
    assert walks and any(walk.is_whole for walk in walks) != is_forked


def test_figures_are_in_step_though_the_middle_walk_finds_no_new_one():
    walks = [Walk(n, 20 * n, size * MB) for n, size in enumerate([250, 280, 310, 330, 350])]
    census = census_of(walks, {"kind": "figures"})
    counts = [2, 3, 4, 4, 4]
    points = tuple(Point(walk.at, count) for walk, count in zip(walks, counts, strict=True))
    census = replace(census, series=(replace(census.series[0], points=points),))
    assert holders.of_host(census).kind == "figures"


def test_with_time_to_spare_walks_take_a_hundredth_of_it(monkeypatch):
    walks = walks_of(monkeypatch, lambda seconds: seconds / 150, 140, limit=1 << 40)
    assert len(walks) >= 3
    assert all(n * Reader.COST_S <= 0.01 * walk.at for n, walk in enumerate(walks, 1))


SOURCE = """
    history = {"loss": [], "images": []}
    history["images"].append(None)
    class Meter:
        def add(self, value):
            self.values.append(value)
    class Log:
        def add(self, value):
            self.values.append(value)
            self.twice.append(value)
            self.twice.append(value)
    def train(cache):
        for batch in loader:
            history["loss"].append(1)
            history["images"].append(batch)
            loss = step(batch)
            loss = loss / 4
    def other():
        cache = {}
        cache[1] = 2
"""


@pytest.mark.parametrize(
    ("fields", "line"),
    [
        ({"path": 'history["images"]', "name": "history"}, 15),
        ({"path": "history[...]", "name": "history"}, None),
        ({"name": "values", "held_as": "attribute", "owner": "Log"}, 9),
        ({"name": "values", "held_as": "attribute", "owner": "Subclass"}, None),
        ({"name": "values", "held_as": "attribute", "owner": "Meter", "package": "lib"}, None),
        ({"name": "twice", "held_as": "attribute", "owner": "Log"}, None),
        ({"name": "cache"}, None),
        ({"kind": "graph", "name": "loss", "held_as": "local"}, None),
    ],
)
def test_a_line_is_given_only_if_it_is_sure(fields, line):
    scope = Frame("train.py", 12, "train")
    given = {"kind": "container", "path": fields["name"], "scope": scope} | fields
    trees = {"train.py": ast.parse(textwrap.dedent(SOURCE))}
    found = filling.find(Series(type="list", points=(), **given), trees)
    assert (found and found.frame.line) == line


@pytest.mark.parametrize(
    ("other_line", "is_trimmed"),
    [("if len(bank) > most: pass", True), ("del bank[0]", True), ("print(len(bank))", False)],
)
def test_a_bound_that_the_source_sets_is_noticed(other_line, is_trimmed):
    tree = ast.parse(f"while True:\n    bank.append(keys)\n    {other_line}")
    found = filling.find(Series("container", "bank", "list", (), name="bank"), {"train.py": tree})
    assert (found.frame.line, found.is_trimmed) == (2, is_trimmed)
