"""The thread count follows a scripted load on a fake machine of six cores."""

from types import SimpleNamespace

import pytest
import torch

from edge_sfda.device import threads


class Machine:
    def __init__(self, load):
        self.load, self.now, self.own, self.busy = load, 0.0, 0.0, 0.0

    def monotonic(self):
        return self.now

    def process_time(self):
        return self.own

    def sleep(self, seconds, own_cores=0):
        self.now += seconds
        self.own += seconds * own_cores
        self.busy += seconds * (self.load + own_cores)

    def cpu_times(self, percpu):
        return [SimpleNamespace(user=self.busy / 6, nice=0, system=0, irq=0, softirq=0)] * 8  # two are not ours


@pytest.fixture
def cores(monkeypatch):
    machine, count = Machine(0), [6]
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(threads, "time", machine)
    monkeypatch.setattr(threads, "psutil", machine)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(6)))
    monkeypatch.setattr(torch, "get_num_threads", lambda: count[-1])
    monkeypatch.setattr(torch, "set_num_threads", count.append)
    return machine


@pytest.mark.parametrize(("load", "count"), [(0, 6), (0.2, 6), (1, 5), (2.5, 3), (6, 1)])
def test_it_takes_the_free_cores_and_gives_the_count_back(load, count, cores):
    cores.load = load
    with threads.sharing_cores():
        assert torch.get_num_threads() == count
    assert torch.get_num_threads() == 6


def test_it_follows_a_lasting_load_but_not_a_blip_nor_its_own_work(cores):
    counts = []
    with threads.sharing_cores() as follow_load:
        for cores.load in (0, 4, 0, 4, 4, 4, 0, 0):
            cores.sleep(1.1, own_cores=min(torch.get_num_threads(), 6 - cores.load))
            follow_load()
            counts.append(torch.get_num_threads())
    assert counts == [6, 6, 6, 6, 2, 2, 2, 6]


def test_a_count_that_the_user_fixed_stays(cores, monkeypatch):
    cores.load = 6
    monkeypatch.setenv("OMP_NUM_THREADS", "6")
    with threads.sharing_cores():
        assert torch.get_num_threads() == 6
