import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import d2r
from d2r import InputError
from d2r.fusion import dropped
from d2r.ops import cores

CLOSE = {"atol": 1e-3, "rtol": 0}


@pytest.fixture
def shared_out(monkeypatch):
    """Call it, and any batch goes to three threads. It returns the threads that the fuser then runs on."""
    before, run, seen = torch.get_num_threads(), d2r.Fuser._run, set()

    def watched(*arguments):
        seen.add(threading.current_thread())
        return run(*arguments)

    def start():
        torch.set_num_threads(3)
        for module in ("fuser", "intake"):
            monkeypatch.setattr(f"d2r.fusion.{module}.BOXES_A_THREAD", 8)
        monkeypatch.setattr(d2r.Fuser, "_run", watched)
        return seen

    yield start
    torch.set_num_threads(before)


def test_threads_change_nothing_and_log_once(fitted, results, shared_out, caplog):
    for result in results["keen"]:
        result["labels"][0] = 99
    tables = {name: d2r.Detections.from_list(own) for name, own in results.items()}
    alone = fitted(results), fitted(tables).columns()
    seen = shared_out()
    caplog.clear()
    assert_close((fitted(results), fitted(tables).columns()), alone, **CLOSE)
    assert seen and threading.main_thread() not in seen
    assert caplog.messages == [f"{dropped.UNLISTED}: keen 6"] * 2


def test_classes_that_first_appear_in_later_chunks_keep_their_labels(results, shared_out, monkeypatch):
    for own in results.values():
        for image, result in enumerate(own):
            result.update(labels=result["labels"] + 10 * image, scores=result["scores"].sigmoid())
    general = d2r.Fuser.general(results)
    alone = general(results, min_score={None: 0.1})
    shared_out()
    monkeypatch.setattr("d2r.fusion.batch.rows_per_run", lambda *_: 40)
    assert_close(general(results, min_score={None: 0.1}), alone, **CLOSE)


def test_the_first_fault_is_raised_and_the_next_call_works(fitted, results, shared_out):
    shared_out()
    expected = fitted(results)
    broken = {name: [{k: v.clone() for k, v in r.items()} for r in own] for name, own in results.items()}
    for image in (3, 5):
        broken["keen"][image]["scores"][0] = torch.nan
    with pytest.raises(InputError, match="keen: image 3: row 0"):
        fitted(broken)
    assert_close(fitted(results), expected)


def test_gradients_stay_on_the_calling_thread(fitted, results, shared_out):
    seen, scores = shared_out(), results["keen"][4]["scores"].requires_grad_()
    fitted(results)[4]["scores"].sum().backward()
    assert scores.grad.any() and seen == {threading.main_thread()}


def test_another_numbering_is_refused_as_on_one_thread(shared_out):
    found = {name: table.to_list() for name, table in d2r.simulate(40, seed=2)[0].items()}
    for name, own in found.items():
        labels = [(result["labels"] + (name == "keen")) % 5 for result in own]
        found[name] = [
            {"boxes": result["boxes"], "scores": result["scores"].sigmoid(), "labels": label}
            for result, label in zip(own, labels, strict=True)
        ]
    shared_out()
    with pytest.raises(InputError, match="another numbering"):
        d2r.Fuser.general(found)(found)


def test_the_earliest_part_gives_the_error():
    second_failed = threading.Event()

    def fail(part):
        second_failed.set() if part else second_failed.wait(60)
        raise KeyError(part)

    with pytest.raises(KeyError, match="0"):
        cores.on_threads(fail, range(4), 2)


def test_one_image_keeps_torchs_threads(fitted, results, shared_out):
    seen = shared_out()
    fitted({name: own[:1] for name, own in results.items()})
    assert seen == {threading.main_thread()}


def test_one_torch_thread_means_no_others(fitted, results, shared_out):
    seen = shared_out()
    torch.set_num_threads(1)
    fitted(results)
    assert seen == {threading.main_thread()}


def test_torch_keeps_its_threads_and_callers_can_overlap(fitted, results, shared_out):
    shared_out()
    cores._workers.cache_clear()
    expected = fitted(results)
    with ThreadPoolExecutor(4) as callers:
        assert torch.get_num_threads() == callers.submit(torch.get_num_threads).result() == 3
        assert_close(list(callers.map(fitted, [results] * 8)), [expected] * 8)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_gets_its_own_threads():
    assert cores.on_threads(abs, [-1, -2], 2) == [1, 2]
    child = multiprocessing.get_context("fork").Process(target=cores.on_threads, args=(abs, [-1, -2], 2))
    child.daemon = True
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_work_is_done_while_python_exits():
    script = """
import time
from concurrent.futures import ThreadPoolExecutor
from d2r.ops.cores import on_threads
on_threads(abs, [-1, -2], 2)
ThreadPoolExecutor(1).submit(lambda: time.sleep(0.5) or print(on_threads(abs, [-1, -2], 2)))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[1, 2]\n"
