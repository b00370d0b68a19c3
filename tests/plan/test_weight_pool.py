from gearline.plan.weight_pool import ring


def test_slots_lie_end_to_end_and_wrap():
    slots = ring([40, 40, 30, 30, 30, 100], 100)
    assert [slot.place.start for slot in slots] == [0, 40, 0, 30, 60, 0]
    assert [slot.overwrites for slot in slots] == [(), (), (0,), (1,), (), (2, 3, 4)]
