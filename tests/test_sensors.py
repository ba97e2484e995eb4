import pytest

from edge_sfda.device import sensors


def test_a_device_that_shows_nothing_reads_as_unknown(machine):
    readings = (sensors.board, sensors.l4t_release, sensors.power_mode, sensors.celsius, sensors.watts)
    assert [read() for read in readings] == [None] * 5


def test_a_jetson_is_read_by_name(machine):
    machine.become_jetson()
    assert (sensors.board(), sensors.l4t_release()) == ("NVIDIA Jetson Orin Nano", "36.4.3")
    assert (sensors.power_mode(), sensors.celsius(), sensors.watts()) == ("25W", 61.5, 7.5)


def test_without_a_rail_for_the_whole_module_the_rails_are_added(machine):
    machine.become_jetson(rails=("VDD_GPU_SOC", "VDD_CPU_CV", "NC"))
    assert sensors.watts() == pytest.approx(7.5 + 2.5)
