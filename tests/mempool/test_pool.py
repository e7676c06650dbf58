from gauss.mempool.pool import Item, Pool

SESSION = (b"author", b"session")


def batch(sequence, variant=b""):
    return Item(bytes([sequence]) + variant, b"entry", 1, 0.0, False, 0, SESSION, sequence)


def pool_of(*sequences):
    pool = Pool()
    for sequence in sequences:
        pool.add(batch(sequence), expected=0)
    return pool


def ready(pool):
    return [item.sequence for item in pool.ready.values()]


def test_batches_behind_a_gap_wait_and_then_come_out_in_order():
    pool = pool_of(2, 0, 3)
    assert ready(pool) == [0]
    pool.add(batch(1), expected=0)
    assert ready(pool) == [0, 1, 2, 3]


def test_a_gap_that_another_node_filled_releases_what_waited():
    pool = pool_of(0, 2, 3)
    pool.settle(SESSION, expected=2)
    assert ready(pool) == [2, 3]


def test_a_second_batch_with_the_same_number_is_not_kept():
    pool = pool_of(0)
    pool.add(batch(0, b"other"), expected=0)
    assert list(pool.items) == [batch(0).id]


def test_discarding_a_batch_leaves_none_that_would_be_proposed_for_ever():
    pool = pool_of(0, 1, 2)
    pool.discard(batch(1).id)
    assert (pool.items, pool.ready, pool.size, pool.charged, pool.sessions()) == ({}, {}, 0, {}, [])
