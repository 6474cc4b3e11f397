
def add(a: int, b: int) -> int:
    '''Add.

    Args:
        a: One.
        b: Two.
    '''
    return a + b

def right(answer, row):
    return float(answer.text == str(row["total"]))
