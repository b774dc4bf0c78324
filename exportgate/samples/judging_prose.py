"""English prose that a language model is scored on. Nothing may calibrate on it."""

EVERYDAY = (
    "My aunt kept bees on the roof of a bus depot for eleven years. She said that town honey was better than country "
    "honey, because a field offers one flower for three weeks and then nothing, while the parks and window boxes go on "
    "from March until the first frost. The drivers were paid in jars, and in return they told her whenever a swarm had "
    "settled on somebody's wing mirror.",
    "The regional court ruled on Wednesday that the owners of a collapsed car park must pay for the damage to the "
    "shops beside it. Inspectors had warned twice that salt from the roads was eating into the concrete, the judge "
    "said, and both reports had been filed without being read. Nobody was hurt in the collapse, which took place on a "
    "public holiday. The company has thirty days in which to appeal.",
    "It was nearly dark when Ilse reached the top of the pass, and the hut that the map had promised was a heap of "
    "stones. She sat down on her pack and ate the last of the cheese. Below her, very far away, a dog was barking. "
    "Where there is a dog, she thought, there is somebody who feeds it; and she stood up, turned her back on the path, "
    "and began to climb down towards the sound.",
    "Before the railways, every town kept its own time. Noon was simply the moment when the sun stood highest, so a "
    "traveller going west had to put his watch back a few minutes at each stop. This troubled no one while the fastest "
    "thing on the road was a horse. Once trains shared a single track, however, a disagreement of ten minutes could "
    "kill people, and the companies imposed one clock on the whole line.",
    "Slice the onions thinly and cook them in butter over a low heat for at least forty minutes, stirring now and "
    "then, until they are soft and brown. Do not be tempted to hurry. Add the stock, a bay leaf and a splash of "
    "vinegar, and let it simmer while you grate the cheese. Taste before you add any salt, since both the stock and "
    "the cheese will bring plenty of their own.",
    "Dear Mr Halloran,\n\nThank you for your letter of 3 June. I am sorry to hear that the wardrobe arrived without "
    "its doors, and sorrier still that the doors were then delivered to your neighbour. Our driver will call on "
    "Tuesday morning to put the two together. We have refunded the cost of delivery, which should reach your account "
    "within five working days.\n\nYours sincerely,\nRuth Abara",
    "The second album is quieter than the first, and on the whole better. The band has stopped trying to fill every "
    "bar, and the singer, who used to shout over the drums, turns out to have a low and rather weary voice that suits "
    "the songs. Two tracks near the end go on for much too long. Still, I have played it every evening this week, "
    "which is more than I can say for anything else released this year.",
    "We tend to think that we remember an event and then tell it, but the order is often the reverse. Each telling "
    "smooths the story a little, drops a detail that got no laugh, and moves the speaker closer to the centre. After "
    "twenty years it is the story that we remember. That is why two sisters can describe the same childhood and each "
    "be quite sure that the other is making it up.",
    "With six minutes left the visitors were two goals ahead, and many of the home supporters had already gone to "
    "find their cars. They missed a header from a corner, a penalty that had to be taken twice, and a winner that went "
    'in off the back of the goalkeeper\'s head. "I would like to tell you that we practised it," the coach said '
    'afterwards, "but you have all seen us practise."',
    "An octopus has no bones, and can pass through any gap that is wider than its beak. Most of its nerve cells lie "
    "in its arms, which explore cracks and taste what they touch without waiting for instructions. Keepers in "
    "aquariums learn to put weights on the lids of the tanks. The animal seldom lives for more than two years, and it "
    "learns all that it knows with no help from its parents.",
    "The tenant shall keep the interior of the property in good repair, fair wear and tear excepted, and shall not "
    "make any alteration without the landlord's written consent. Rent is payable monthly in advance. Either party may "
    "end this agreement by giving not less than two months' notice, provided that such notice does not expire before "
    "the end of the fixed term.",
    "The old town is best seen early, before the coaches arrive. Start at the fish market, cross the river by the "
    "covered bridge, and take any of the lanes that lead uphill; they all come out at the cathedral. The tower has 312 "
    "steps and no handrail. Most museums are shut on Mondays, and few restaurants will serve you dinner before eight, "
    "so carry something to eat.",
    "When prices rise faster than wages, households first give up the things that they can postpone. They keep the "
    "car for another year and put off painting the house. Shops respond by ordering less, factories cut their "
    "overtime, and the workers who lose it postpone something in their turn. A central bank that raises interest rates "
    "is counting on exactly this, though it rarely says so in public.",
    "ok so I finally tried the climbing gym that everyone keeps going on about, and I have thoughts. First, nobody "
    "warned me about the shoes?? They are supposed to hurt, apparently. Second, I was overtaken by a child of about "
    "six, who then offered me advice. Can't lift my arms today and had to drink my coffee through a straw. Anyway I've "
    "signed up for three months.",
    "The clockmaker had three apprentices, and when he grew old he gave each of them a broken watch. The first mended "
    "his in a day. The second took a week, and made it better than new. The third came back after a month with the "
    "watch still broken, and said that he had found out who owned it, and that she wanted it left at the hour when it "
    "had stopped. He was given the shop.",
    "Most sprained ankles get better without treatment. For the first two days, rest the foot on a cushion and hold "
    "something cold against it for fifteen minutes at a time. After that, gentle movement helps more than rest does. "
    "See a doctor if you cannot take four steps, if the bone itself is tender, or if the swelling is no better after a "
    "week.",
)

TECHNICAL = (
    "A write-ahead log makes a database durable without forcing every changed page to disk. Before a transaction "
    "commits, a record of each change is appended to the log and flushed. The pages themselves are written later, in "
    "whatever order is convenient. After a crash, recovery starts from the last checkpoint, replays the changes of "
    "committed transactions, and undoes those of the transactions that were still open.",
    "The sender keeps a congestion window, which limits how many bytes may be in flight without an acknowledgement. "
    "At the start of a connection the window doubles with every round trip. When a packet is lost, the sender takes "
    "that as a sign of a full queue somewhere along the path, halves the window, and from then on increases it by only "
    "one segment at a time.",
    "A generational garbage collector relies on the observation that most objects die young. New objects are "
    "allocated in a small region, which is collected often by copying the few survivors elsewhere. To avoid scanning "
    "the whole heap each time, the runtime must know which old objects point to young ones, so the compiler inserts a "
    "write barrier at every store of a reference.",
    "In a heat pump, the refrigerant evaporates at low pressure and absorbs heat from the outside air. The compressor "
    "then raises its pressure, and with it the temperature at which it condenses. The coefficient of performance is "
    "the ratio of the heat delivered to the electrical work done. It is typically between 3 and 4, and falls as the "
    "difference between the two temperatures grows.",
    "The polymerase chain reaction copies a chosen stretch of DNA. The sample is heated to about 95 °C to separate "
    "the strands, cooled so that two short primers can bind on either side of the target, and warmed again while the "
    "enzyme extends them. Each cycle doubles the number of copies, so thirty cycles can turn a single molecule into "
    "roughly a billion.",
    "Let f be continuous on the closed interval [a, b], and suppose that f(a) and f(b) have opposite signs. Then f "
    "has a root in the interval. The bisection method evaluates f at the midpoint and keeps the half in which the sign "
    "changes. After n steps the error is at most (b - a) / 2^n, so convergence is slow but, unlike that of Newton's "
    "method, guaranteed.",
    "To rotate the signing key, first publish the new public key alongside the old one, and wait until every client "
    "has refreshed its cache. Only then should the server begin to sign with the new key. Tokens that were issued "
    "earlier remain valid until they expire, so the old key must not be removed for at least the maximum lifetime of a "
    "token, which is 24 hours by default.",
    "Concrete is strong in compression and weak in tension. In a simply supported beam, the load stretches the lower "
    "face, so that is where the steel bars are placed. Designers deliberately use less steel than would balance the "
    "concrete: the bars then yield first, and the beam sags and cracks visibly before it fails, instead of being "
    "crushed without warning.",
    "The outage began at 09:14 UTC, when a configuration change reduced the size of the connection pool from 200 to "
    "20. Requests queued, timed out, and were retried by the clients, which tripled the load. Health checks shared the "
    "same pool, so the load balancer removed instances that were merely busy. We rolled the change back at 09:41, and "
    "error rates returned to normal within five minutes.",
    "A signal must be sampled at more than twice its highest frequency. Any component above that limit is folded back "
    "into the lower band, where it cannot be told from a real one. For this reason an analogue low-pass filter is "
    "placed before the converter. Sampling much faster than necessary allows a simpler filter, and the surplus samples "
    "can be discarded digitally afterwards.",
    "Cross-validation estimates how well a model will do on data that it has not seen. The training set is split into "
    "k folds, and each fold in turn is held out while the model is fitted to the others. Any preprocessing that learns "
    "from the data, such as scaling or feature selection, has to be repeated inside each fold. Otherwise information "
    "leaks, and the estimate is too optimistic.",
    "Each process has its own page table, which maps virtual addresses to frames of physical memory. Because walking "
    "the table takes several memory accesses, the processor caches recent translations. If a page is not present, the "
    "hardware raises a fault, and the kernel either loads the page from disk and restarts the instruction, or "
    "terminates the process with a segmentation violation.",
    "A buffer solution contains a weak acid and its conjugate base in similar amounts. Added hydrogen ions are taken "
    "up by the base, and added hydroxide is neutralised by the acid, so the pH changes very little. The buffer works "
    "best within about one unit of the acid's pKa, and its capacity is proportional to the total concentration of the "
    "two species.",
    "The function returns the number of bytes that were read, which may be fewer than were requested. A return value "
    "of zero indicates the end of the stream. If the descriptor is in non-blocking mode and no data is available, the "
    "call fails immediately, and the caller should wait for it to become readable before trying again. It is not safe "
    "to share one buffer between threads.",
    "When a planet passes in front of its star, the star dims by a fraction equal to the ratio of their projected "
    "areas: about one per cent for a gas giant. The interval between transits gives the orbital period. The mass must "
    "be found separately, from the Doppler shift of the star's spectral lines, and the two measurements together yield "
    "the planet's mean density.",
    "A three-way merge compares each branch with their most recent common ancestor. A region that has changed on only "
    "one side is taken from that side, and a region that has changed on both is reported as a conflict. The algorithm "
    "knows nothing about the meaning of the text, so a merge can succeed cleanly and still produce a program that does "
    "not compile.",
)
