from tokenrig.inference.request_queue import RequestQueue


def test_order_is_kept_and_a_request_leaves_from_wherever_it_stands():
    line = RequestQueue(lambda choice: choice // 10)
    line.extend([10, 20, 11, 21])
    assert [line.take_first() for _ in range(3)] == [10, 20, 11]
    line.put_first(11, 20)
    assert (list(line), line.first) == ([11, 20, 21], 11)
    line.drop(2)
    line.drop(7)
    assert list(line) == [11]
    line.drop(1)
    assert not line
