"""Mixed prompts: from an edit, whose answer copies most of it, to prose, which copies nothing."""

PROMPTS = {
    "code edit": """\
Rename the function `area` to `rectangle_area` in this code, and show the whole code.

def area(width, height):
    if width < 0 or height < 0:
        raise ValueError("a side cannot be negative")
    return width * height""",
    "summary": (
        "Summarise this in two sentences. The town library will close for repairs from March to "
        "May. Its roof has leaked since the autumn storms, and the reading room has been shut for "
        "weeks. Until it reopens, books can be borrowed from a van on the market square."
    ),
    "new code": "Write a Python function that counts the words in a text file.",
    "question": "Why is the sky blue by day and red at sunset?",
    "arithmetic": "A train covers 150 km in 2 hours. How far does it go in 5? Show the steps.",
    "story": "Write the opening of a story about a lighthouse keeper who finds a map.",
}
WARM_UP = "List the days of the week, and then list them again in the same order."
