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

MULTILINGUAL = (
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
GREETING = "Hello there, and what comes next?"
OPENINGS = ("The first thing to do when a bicycle chain comes off is", "On the morning of the wedding, the baker")
QUESTIONS = ("What colour is a ripe banana? Answer in one word.",)
CONVERSATION = (
    {"role": "system", "content": "You sell tickets at the harbour."},
    {"role": "user", "content": "When does the ferry leave?"},
    {"role": "assistant", "content": "At nine."},
    {"role": "user", "content": "Et en hiver ?"},
)

# Rendered as lines of print.
LINES = (
    "Fresh bread every morning",
    "Total due 48.20",
    "The ferry leaves at nine",
    "Please close the gate",
    "Invoice number 70315",
    "Two coffees and a scone",
    "Open Monday to Friday",
    "Thank you for your visit",
    "Platform 6 for the coast",
    "Keep this receipt",
    "Apples 3 for 1.50",
    "No parking after dark",
    "Harbour Road Garage",
    "Paid by card",
    "Delivery on 14 March",
    "Wet paint on the stairs",
    "Room 208 second floor",
    "Half price until Sunday",
    "Library books are due",
    "Salt and black pepper",
    "Change given 6.75",
    "Ring the bell twice",
    "Yellow wool socks",
    "Table for four at eight",
    "Quality checked by hand",
    "Next collection 5 pm",
    "Frozen peas 900 g",
    "Mind the low beam",
    "Return ticket adult",
    "Jam made in the village",
    "Weight 12 kg",
    "Exit through the garden",
)
# In threes on one subject, so that each has near neighbours; pleased, displeased and plain, so that labels vary.
SENTENCES = (
    "The soup was wonderful, and the bread was still warm.",
    "Our dinner came cold and an hour late.",
    "The restaurant serves lunch from noon until three.",
    "I loved every minute of this clever, gentle film.",
    "The film is long, loud and very dull.",
    "The cinema shows two films on Saturday.",
    "The train was clean, quiet and right on time.",
    "Our train broke down twice, and nobody told us why.",
    "The last train to the city leaves at eleven.",
    "This phone has a beautiful screen.",
    "The battery of my new phone died after a week.",
    "The phone comes with a cable and a case.",
    "It was a perfect day for a walk in the hills.",
    "The rain ruined our holiday.",
    "Tomorrow will be cloudy, with wind from the west.",
    "She is the best teacher that our school has ever had.",
    "The lessons were confusing and badly planned.",
    "The school year begins in September.",
    "The doctor was kind and explained everything clearly.",
    "I waited five hours at the hospital and saw no one.",
    "Take one tablet with water before breakfast.",
    "What a splendid goal in the final minute!",
    "The team played terribly and deserved to lose.",
    "The match starts at half past two.",
    "The roses in the garden have never looked better.",
    "Slugs have eaten all of my lettuces again.",
    "Plant the seeds in spring, two centimetres deep.",
    "This book made me laugh from the first page to the last.",
    "I gave up on the novel after three tedious chapters.",
    "The library lends books for up to a month.",
    "The bank sorted out my problem in minutes.",
    "They charged me twice and refused to pay it back.",
    "Interest is added to the account every year.",
    "Our hotel room had a glorious view of the sea.",
    "The bed was hard and the room smelled of smoke.",
    "Guests must leave their rooms by ten.",
)
# A query, a passage that answers it, one that is only on its subject, and one that has nothing to do with it.
SEARCHES = (
    (
        "how long should an egg boil",
        "Boil an egg for six minutes for a soft yolk, or ten for a hard one.",
        "Eggs keep for about a month in the fridge, and a fresh egg sinks in water.",
        "The bridge was closed to lorries after the storm.",
    ),
    (
        "why do leaves turn yellow in autumn",
        "In autumn, leaves turn yellow because their green chlorophyll breaks down and other pigments show.",
        "Rake up fallen leaves in autumn and add them to the compost.",
        "A return ticket costs less after half past nine.",
    ),
    (
        "what is the capital of Portugal",
        "Lisbon is the capital of Portugal and its largest city.",
        "Portugal grows much of the world's cork.",
        "Whisk the cream until it holds its shape.",
    ),
    (
        "how to mend a bicycle puncture",
        "To mend a puncture, take out the bicycle's inner tube, find the hole and glue a patch over it.",
        "A bicycle chain needs oil after a ride in the rain.",
        "The choir meets on Thursdays in the village hall.",
    ),
    (
        "when does the library open on Sunday",
        "On Sundays the library opens at eleven and closes at four.",
        "The library has a new room for children's books.",
        "Copper conducts heat better than steel does.",
    ),
    (
        "How many legs does a spider have?",
        "A spider has eight legs, two more than an insect.",
        "Many spiders spin a new web every night.",
        "Our office has moved to the third floor.",
    ),
    (
        "what causes the tides",
        "Tides are caused by the pull of the moon and the sun on the oceans.",
        "At low tide you can walk across the sand to the island.",
        "She paid for the piano in twelve instalments.",
    ),
    (
        "reset a forgotten password",
        "If you have forgotten your password, choose Reset on the sign-in page and follow the link that we email you.",
        "A good password is long and is used for only one account.",
        "Plums ripen towards the end of August.",
    ),
    (
        "Who wrote Pride and Prejudice?",
        "Jane Austen wrote Pride and Prejudice, which was published in 1813.",
        "Pride and Prejudice has been filmed several times.",
        "The pump must be drained before the first frost.",
    ),
    (
        "symptoms of flu",
        "Flu usually brings a sudden fever, aching muscles, a dry cough and tiredness.",
        "The chemist offers flu vaccines from October.",
        "The goalkeeper was sold for a record fee.",
    ),
    (
        "at what temperature does water freeze",
        "Water freezes at 0 degrees Celsius, which is 32 degrees Fahrenheit.",
        "The water in the lake is warmest in late summer.",
        "He keeps his stamps in a leather album.",
    ),
    (
        "Can I return shoes that I have worn?",
        "Shoes that have been worn outdoors cannot be returned unless they are faulty.",
        "These shoes come in brown and black, and in half sizes.",
        "Jupiter is the largest of the planets.",
    ),
)
# What each of the recordings in speech/ says, in the order of their names.
SPOKEN = (
    "The ferry leaves the harbor every morning.",
    "Please put the bread on the kitchen table.",
    "My sister works at the hospital in the city.",
    "It rained all night, and the river is high.",
    "Could you tell me the way to the station?",
    "The children are playing in the garden.",
    "We need more milk, some eggs and a bag of sugar.",
    "He opened the window and looked at the stars.",
    "The meeting will begin after lunch.",
    "She is reading a long book about birds.",
    "Turn left at the church and cross the bridge.",
    "Winter is cold here, but the summer is warm.",
)
