"""Conversations to calibrate on, in which the user and the assistant take turns. None may be among those that judge."""

DIALOGUES = (
    (
        "How does a virus differ from a bacterium?",
        "A bacterium is a living cell that can reproduce by itself. A virus is much smaller, and can only multiply "
        "inside the cells of a host. That is why antibiotics work against bacteria, but do nothing for a cold.",
        "So why did my doctor give me some for flu?",
        "Possibly because you had a second infection on top of it. It's worth asking them directly.",
    ),
    (
        "A train travels 210 km in 2.5 hours. How far does it go in 4 hours at the same speed?",
        "First find the speed: 210 / 2.5 = 84 km/h.\n\nThen multiply by the time: 84 * 4 = 336.\n\nThe train travels "
        "**336 km**.",
    ),
    (
        "Write a Python function that counts the vowels in a string.",
        'Here is a simple way to do it:\n\n```python\ndef count_vowels(text):\n    return sum(c in "aeiou" for c in '
        "text.lower())\n```\n\nIt converts the text to lower case, and adds one for each vowel. For example, "
        '`count_vowels("Hello")` returns 2.',
    ),
    (
        "hey, any ideas for a cheap birthday present for my dad? he likes fishing",
        "Sure! Here are a few:\n\n- A good head torch for early mornings\n- A waterproof notebook for his catches\n"
        "- A flask, with a promise to come along one day\n\nHow much would you like to spend?",
        "about 20 dollars",
        "Then I'd go for the head torch. You can get a reliable one for that price.",
    ),
    (
        "Translate into Spanish: The shop is closed on Sundays.",
        "La tienda está cerrada los domingos.",
        "And into German?",
        "Das Geschäft ist sonntags geschlossen. Let me know if you need any other languages.",
    ),
    (
        "I've been feeling overwhelmed at university and I can't seem to start anything.",
        "I'm sorry to hear that. It happens to many students, and it doesn't mean that you're lazy. Try choosing one "
        "small task, and working on it for just ten minutes. If the feeling doesn't lift, your university probably "
        "has a counselling service. Would you like help in making a plan for this week?",
    ),
    (
        'Is this review positive or negative? "The plot was slow, but the ending made up for everything."',
        "It is mostly positive. The writer criticises the pace, but says that the ending outweighs it.",
        "Rewrite it to sound more formal.",
        "Although the narrative develops slowly, the conclusion amply rewards the viewer's patience.",
    ),
    (
        "Who painted the ceiling of the Sistine Chapel, and how long did it take?",
        "Michelangelo painted it between 1508 and 1512, so it took about four years. He thought of himself as a "
        "sculptor, and accepted the commission from Pope Julius II reluctantly.",
        "Can you book me a ticket?",
        "I can't make bookings, but you can buy one on the official website of the Vatican Museums.",
    ),
    (
        "Tell me a very short story about a robot.",
        "Every morning, the robot watered the garden of a house where nobody lived any more. One spring, a girl "
        'climbed over the wall and asked who all the flowers were for. It thought for a long time. "You," it said.',
    ),
    (
        "I accidentally committed a file to git. How do I undo that?",
        "If you haven't pushed yet, follow these steps:\n\n1. Run `git rm --cached FILE` to stop tracking it.\n2. Add "
        "its name to `.gitignore`.\n3. Run `git commit --amend`.\n\nIf it contained a password, change that anyway.",
        "Thank you!",
        "You're welcome. Good luck with the project!",
    ),
    (
        "Should I pay off my credit card or start saving first?",
        "In most cases the card comes first, because its interest is far higher than what savings earn. However, it "
        "is sensible to keep a small emergency fund, so that an unexpected bill doesn't put you back into debt.",
    ),
    (
        "Explain like I'm five: why is the sky blue?",
        "Sunlight is made of all the colours mixed together. When it comes through the air, the blue part bounces "
        "around much more than the others, like a little ball. So wherever you look, some blue is coming at you!",
        "Is it true on Mars too?",
        "No. The air there is thin and full of dust, so the daytime sky is the colour of butterscotch.",
    ),
)
# To be printed as lines, and to be spoken.
SPOKEN = (
    "The museum opens late on the first Thursday of each month.",
    "Could you move the blue chairs into the other room?",
    "Her younger brother has just found a job in Canada.",
    "We measured the garden twice and got different answers.",
    "Nobody expected the river to rise so quickly.",
    "Add the sugar slowly, and keep stirring until it thickens.",
    "Seven students missed the exam because of the storm.",
    "I would rather walk than wait for another taxi.",
    "The judge asked both lawyers to speak more clearly.",
    "Why does this machine make such a strange noise?",
    "They painted the kitchen yellow while we were away.",
    "A good night's sleep is usually the best medicine.",
)
