"""The natural text that probes are made of."""

PASSAGE = """\
The ferry to the island leaves twice a day in summer and only once in winter, when the harbour is often closed by \
wind. Most of the passengers are people who live there: a nurse, two teachers, and the man who repairs the water \
pumps. They sit in the same seats every morning and say very little until the coffee has been poured.

Last year the council decided to replace the old lighthouse lamp with a smaller electric one. The work was supposed \
to take three weeks, but the engineers found that the iron stairs had rusted through, and it was October before the \
light came on again. In the meantime, the fishermen steered by the window of the bakery, which opens at four.

Bread is a simple thing to describe and a hard thing to make well. Flour and water are mixed and left to rest, so \
that the proteins can join into long strands. Yeast feeds on the sugars and gives off carbon dioxide, which is \
trapped in the dough and makes it rise. If the room is too warm, the loaf grows quickly and tastes of nothing. If it \
is too cold, the baker has to wait, and so does everyone else.

"How do you know when it's ready?" the girl asked.
"You knock on the bottom," said her grandfather. "If it sounds like an empty box, it's done."
She knocked, listened carefully, and told him that it sounded more like a door.

The school has 42 pupils and one computer that works. On Fridays the older children use it to record the weather: \
the temperature at noon, the direction of the wind, and the rainfall in millimetres. Their records go back to 1987. \
When a student from the university compared them with the official figures, she found that the two differed by less \
than half a degree, except during one spring when a family of wasps had moved into the thermometer's shelter.

Nobody agrees about the future of the place. Some people want a bridge, because it would bring visitors and make it \
easier to reach the hospital. Others argue that an island with a bridge is only a peninsula, and that the money would \
be better spent on a second boat. The question will be put to a vote in March, provided that the ballot papers arrive.
"""

SCRIPTS = (
    "Der Zug nach Köln fährt heute später, weil über Nacht ein Baum auf die Gleise gefallen ist.",
    "L'été dernier, nous avons repeint la cuisine; ¿quién iba a decir que costaría tanto?",
    "Вчера вечером пошёл снег, и к утру все дороги в деревне стали белыми.",
    "Το λιμάνι είναι ήσυχο το πρωί, πριν επιστρέψουν οι ψαράδες.",
    "图书馆每天早上八点开门，周末要晚一个小时。",
    "駅の近くに小さなパン屋があって、毎朝いい匂いがします。",
    "오늘은 비가 와서 우산을 가지고 학교에 갔습니다.",
    "يفتح السوق أبوابه في الصباح الباكر قبل أن تشتد الحرارة.",
    "आज सुबह बाज़ार में आम बहुत सस्ते मिल रहे थे।",
    "def mean(values):\n\ttotal = sum(values)  # 3.5e-2\n    return total / len(values)\r\n",
    "  Order #4071: 2 × tea ☕, 1 × cake 🍰 — £7.80 (ﬁnal price)  ",
)

# Continued as they are, and, where the model has a chat template, asked as questions, which it should finish.
OPENINGS = ("The first thing to do when a bicycle chain comes off is", "On the morning of the wedding, the baker")
QUESTIONS = ("What colour is a ripe banana? Answer in one word.",)
CONVERSATION = (
    {"role": "system", "content": "You sell tickets at the harbour."},
    {"role": "user", "content": "When does the ferry leave?"},
    {"role": "assistant", "content": "At nine."},
    {"role": "user", "content": "Et en hiver ?"},
)
