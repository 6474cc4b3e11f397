
def vowels(answer, row):
    return sum(map(answer.count, "aeiou")) / 4

def short(answer, row):
    return len(answer) < row["size"]
