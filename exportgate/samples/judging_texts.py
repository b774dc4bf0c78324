"""The text that a language model is scored on, by kind. What judges must never calibrate."""

# Text in other scripts is the point.
# ruff: noqa: RUF001

from exportgate.samples.judging_code import CODE
from exportgate.samples.judging_prose import EVERYDAY, TECHNICAL

# The user and the assistant take turns. A model with a chat template gets them through it.
CONVERSATIONS = (
    (
        "My tomato plants have yellow leaves at the bottom. Should I worry?",
        "Probably not. The oldest leaves often turn yellow once the plant shades them. If it spreads upwards, the "
        "plant may be short of nitrogen, or its roots may be too wet.",
        "I water them twice a day.",
        "That is likely to be the cause. Water deeply, and only when the top of the soil is dry.",
    ),
    (
        "A jacket costs 80 euros after a discount of 20%. What was the price before?",
        "The sale price is 80% of the original, so divide by 0.8:\n\n80 / 0.8 = 100\n\nThe jacket cost 100 euros. A "
        "common mistake is to add 20% to 80, which gives 96.",
    ),
    (
        "Make this more polite: Send me the report, it's late again.",
        "Could you send me the report when you have a moment? I was expecting it yesterday, so please let me know if "
        "anything is holding it up.",
        "Shorter, please.",
        "Could you send me the report today? Thank you!",
    ),
    (
        "Why does Python say 'list index out of range' for items[len(items)]?",
        "Indexes start at 0, so the last element is at `len(items) - 1`. You can write `items[-1]` to get it "
        "directly. That still fails if the list is empty, so check with `if items:` first.",
    ),
    (
        "Give me three ideas for a rainy afternoon with a five-year-old.",
        "1. **Build a den** out of chairs and blankets, and read in it by torchlight.\n2. **Bake biscuits**, and let "
        "the child cut the shapes.\n3. **Go out anyway** in boots, and look for the deepest puddle.",
    ),
    (
        "What will the weather be like here tomorrow?",
        "I can't look up a forecast, and I don't know where you are. Your national weather service will have one for "
        "your town.",
        "Fair enough. What does a falling barometer mean?",
        "Falling pressure usually means that clouds, wind and rain are on the way. The faster it falls, the stronger "
        "the wind is likely to be.",
    ),
    (
        "Summarise in one sentence: The committee met for three hours. It discussed the roof, the boiler and the "
        "car park. No money is available until April, so every decision was put off until the next meeting.",
        "The committee discussed several repairs, but postponed them all because there is no money until April.",
    ),
    (
        "I have a job interview tomorrow and I can't stop worrying about it.",
        "That's very natural, and it shows that you care. It may help to prepare two or three stories about work that "
        "you are proud of, since they fit many questions. Which part worries you most?",
        "Being asked why I left my last job.",
        "Keep it short and honest, and then turn to what you want to do next.",
    ),
    (
        "Write a four-line poem about a cat in a window.",
        "She keeps her office on the sill\nAnd audits every passing bird;\nThe street goes by, and she sits still,\n"
        "And files it all without a word.",
        "Nice! Give it a title.",
        'How about "The Inspector"?',
    ),
    (
        "Is it true that we only use ten per cent of our brains?",
        "No, that is a myth. Scans show activity throughout the brain over the course of a day, even during sleep, "
        "and damage to almost any region has some effect. The brain also uses about a fifth of the body's energy, "
        "which would be a great waste if most of it were idle.",
    ),
    (
        "Extract the name, city and date as JSON: Leila Haddad will speak in Glasgow on 9 November.",
        '```json\n{"name": "Leila Haddad", "city": "Glasgow", "date": "9 November"}\n```',
        "Now as a line of CSV, with a header.",
        "```\nname,city,date\nLeila Haddad,Glasgow,9 November\n```",
    ),
    (
        "What's the difference between 'affect' and 'effect'?",
        '"Affect" is usually a verb that means to influence: the noise affects my sleep. "Effect" is usually a noun '
        'that means a result: the noise has an effect on my sleep. If you can put "the" in front of it, you almost '
        'certainly want "effect".',
    ),
    (
        "my laptop wont connect to the wifi but my phone does",
        "Then the router is working, and the trouble is in the laptop. Check that flight mode is off, then tell the "
        "laptop to forget the network and join it again.",
        "that worked, thanks",
        "Glad to hear it. It had probably saved an old password.",
    ),
    (
        "Ana is older than Ben, and Ben is older than Chloe. Dev is younger than Chloe. Who is second youngest?",
        "Let's put them in order, from oldest to youngest. Ana comes before Ben, Ben before Chloe, and Chloe before "
        "Dev. So Dev is the youngest, and the second youngest is Chloe.",
    ),
    (
        "How do I ask for the bill in Italian?",
        'Say "Il conto, per favore." To ask whether you can pay by card, say "Posso pagare con la carta?"',
        "Should I leave a tip?",
        "It isn't expected. Many places add a small cover charge, and people often just round the bill up.",
    ),
    (
        "Should I buy a tent or hire one for a single weekend?",
        "For one weekend, hiring or borrowing makes more sense. You get a better tent for the money, and you don't "
        "have to dry it and store it afterwards. If you enjoy the trip and expect to go more than twice a year, buy "
        "one then, when you know what size you need.",
    ),
)

MULTILINGUAL = (
    "Наш сосед каждую весну чинит старую лодку, но ещё ни разу не спустил её на воду. Он говорит, что торопиться "
    "некуда: река никуда не денется.",
    "奶奶不会用手机，所以每个星期天我都给她写一封信。她回信很慢，但是每次都会在信封里放一片院子里的树叶。",
    "Als wir endlich am Bahnhof ankamen, war der letzte Bus längst abgefahren. Eine ältere Frau bot uns an, uns "
    "mitzunehmen, und erzählte während der ganzen Fahrt von ihren Hühnern. Später stellte sich heraus, dass sie in die "
    "entgegengesetzte Richtung gemusst hätte.",
    "يعمل أخي في مكتبة صغيرة وسط المدينة. يقول إن أكثر الزبائن لا يتذكرون اسم الكتاب الذي يريدونه، بل لون غلافه فقط.",
    "先週、初めて一人で山に登りました。頂上では霧で何も見えませんでしたが、そこで食べたおにぎりは忘れられません。",
    "El ayuntamiento anunció ayer que la piscina municipal abrirá dos semanas más tarde de lo previsto. Según el "
    "alcalde, las obras se retrasaron porque una pareja de patos había hecho su nido junto a la depuradora y nadie "
    "quiso molestarla.",
    "मेरे दादाजी रोज़ शाम को छत पर बैठकर रेडियो सुनते हैं। बारिश होने पर भी वे नीचे नहीं आते।",
    "동생은 요리를 배우기 시작한 뒤로 매일 저녁 국을 끓인다. 아직은 조금 짜지만 아무도 말하지 않는다.",
    "Pour régler la hauteur de la selle, desserrez la vis située sous le siège, puis asseyez-vous en gardant un talon "
    "sur la pédale. La jambe doit être presque tendue. N'oubliez pas de resserrer la vis avant de partir, sinon la "
    "selle descendra au premier virage.",
    "Η γιαγιά μου φυλάει τα κλειδιά της σε μια γλάστρα δίπλα στην πόρτα. Το ξέρει όλο το χωριό, αλλά κανείς δεν "
    "μπήκε ποτέ χωρίς να χτυπήσει.",
    "如果程序运行得很慢，先不要急着修改代码。应该先测量每个部分花了多少时间，再决定从哪里开始优化。",
    "Щоб зварити добру каву, не обов'язково мати дорогу машину. Важливіше змолоти зерна перед самим приготуванням і "
    "не заливати їх окропом.",
    "בכל יום שישי אבא שלי קונה פרחים בשוק. הוא תמיד מתווכח על המחיר, ובסוף משלם יותר ממה שביקשו ממנו.",
    "Mỗi buổi sáng, mẹ tôi dậy sớm để tưới rau trước khi trời nắng. Khu vườn tuy nhỏ nhưng đủ cho cả nhà ăn quanh năm.",
    "วันนี้รถติดมาก ฉันจึงลงจากรถเมล์แล้วเดินไปทำงาน",
    "Kasabanın tek sineması geçen yıl kapandı. Şimdi yaz akşamlarında okulun duvarına bir çarşaf asılıyor ve herkes "
    "kendi sandalyesini getirip filmi orada izliyor.",
)


def transcript(turns: tuple[str, ...]) -> str:
    """A conversation for a model that has no chat template."""
    return "".join(f"{('User', 'Assistant')[number % 2]}: {turn}\n" for number, turn in enumerate(turns))


KINDS = {
    "prose": EVERYDAY,
    "technical": TECHNICAL,
    "code": CODE,
    "chat": tuple(map(transcript, CONVERSATIONS)),
    "scripts": MULTILINGUAL,
}
