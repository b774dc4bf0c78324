"""Text for the tasks that ordinary sentences do not exercise."""

# With people, places, organisations and other names, of one token and of several.
NAMED = (
    "Maria Okonkwo moved from Lagos to Rotterdam in the spring.",
    "The Northfield Water Company has opened an office in Leeds.",
    "Tom and Priya walked along the Danube as far as Bratislava.",
    "Professor Henrik Lindqvist teaches Swedish at the University of Otago.",
    "A spokesman for Redwood Airlines said that flights to Lima were late.",
    "Yuki Tanabe won the Harbour Cup for the third time.",
    "The ferry from Piraeus reaches Crete before dawn.",
    "Ahmed Mansour joined the Bank of Ireland last May.",
    "Our German neighbours spend each winter in Portugal.",
    "Claire Dubois wrote to the United Nations about Lake Chad.",
    "The road from Nairobi to Mombasa was closed, said Inspector Wanjiru.",
    "Bellweather Books has bought a printing works near Toronto.",
    "Diego Ferreira scored twice for Porto against Marseille.",
    "She met Oliver at a small Italian restaurant in New York.",
    "The Alps lie between France, Switzerland and Austria.",
    "Mei Chen and Samuel Adeyemi founded Greenlight Robotics in Singapore.",
    "The Red Cross sent blankets to Nepal.",
    "Anna Kowalska plays the cello with the Krakow Chamber Orchestra.",
    "Nobody in Reykjavik had heard of Mr Fitzgerald.",
    "The European Commission will meet in Brussels on Tuesday.",
    "Ravi drove from Chennai to Bangalore with his Australian cousin.",
    "Stonebridge Council thanked Helen Marsh for her work.",
    "Ships leave the Pacific through the Panama Canal.",
    "There is nobody here by that name.",
)
# The number of a paragraph of texts.PASSAGE, and a question that it answers.
QUESTIONS = (
    (0, "How often does the ferry leave in winter?"),
    (0, "What closes the harbour?"),
    (0, "What does the man repair?"),
    (1, "How long was the work supposed to take?"),
    (1, "What had rusted through?"),
    (1, "What did the fishermen steer by?"),
    (2, "What does yeast give off?"),
    (2, "What happens if the room is too cold?"),
    (4, "How many pupils does the school have?"),
    (4, "What had moved into the shelter?"),
    (5, "Why do some people want a bridge?"),
    (5, "When is the vote?"),
)
# What the drawn pictures may be taken for.
LABELS = (
    "stripes",
    "a red circle",
    "a blue square",
    "a green oval on a soft background",
    "a flag",
    "many overlapping shapes in bright colours",
    "a sunset",
    "a dog",
)
