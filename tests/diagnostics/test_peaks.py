from gearline.diagnostics import measure_peaks, peaks
from gearline.observe.profile import Peaks


def test_peaks_are_the_work_over_the_best_time(monkeypatch):
    measure, shapes = peaks._best_time, []

    def in_one_second(side, rows_per_thread, threads):
        rows, seconds = measure(side, rows_per_thread, threads)
        assert seconds > 0
        shapes.append((rows, side))
        return rows, 1.0

    monkeypatch.setattr(peaks, "_LARGE_SIDE", 512)
    monkeypatch.setattr(peaks, "_SECONDS", 0)
    monkeypatch.setattr(peaks, "_best_time", in_one_second)
    assert measure_peaks(threads=1) == Peaks(2 * 384 * 256 * 256, 4 * 512 * 512)
    assert shapes == [(384, 256), (1, 512)]
