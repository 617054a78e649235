"""A large gradient's memory is used again, but only once nothing refers to it."""

import mmap

import torch

from moekit import _gradients
from moekit._gradients import new_gradient

SHAPE = 8, 1 << 20


def test_memory_is_reused_only_after_the_last_view_is_gone(monkeypatch):
    monkeypatch.delattr(mmap, "MADV_FREE")  # so that the system takes nothing back
    first = torch.from_numpy(new_gradient(SHAPE))
    address, view = first.data_ptr(), first.detach()[1].fill_(1)
    del first
    second = new_gradient(SHAPE)
    second[1] = 2
    assert second.ctypes.data != address
    assert (view == 1).all()
    del view
    assert len(_gradients._spares[second.nbytes]) == 1
    assert new_gradient(SHAPE).ctypes.data == address


def test_spares_of_other_sizes_do_not_pile_up():
    for rows in range(8, 12):
        new_gradient((rows, SHAPE[1]))
    assert [len(spares) for spares in _gradients._spares.values()] == [1]


def test_a_spare_that_the_system_took_back_is_replaced():
    _gradients._spares.clear()
    size = new_gradient(SHAPE).nbytes
    (spare,) = _gradients._spares[size]
    spare.madvise(mmap.MADV_DONTNEED)
    assert _gradients._pages(size) is not spare
