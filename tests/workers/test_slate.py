from workers.slate import Slate, ticket


def test_sealing_a_finished_batch_says_nothing_of_the_next_one():
    slate = Slate()
    slate.begin(3, watched=True)
    slate.claim(ticket(3, 0), None)
    assert slate.seal(2).batch == 2
    assert slate.claim(ticket(3, 1), b"value")
