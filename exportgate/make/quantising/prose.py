"""English prose to calibrate on. None of it may be among the texts that judge."""

TECHNICAL = (
    """A gearbox trades speed for torque. If the driven wheel has three times as many teeth as the pinion, it turns at \
a third of the rate, and can exert nearly three times the moment. Helical teeth engage gradually and run more quietly \
than straight ones, but they produce an axial load that the bearings have to carry. Efficiency typically lies between \
95 and 98 per cent for each stage. The remainder is dissipated as heat, which is why large units circulate their oil \
through a cooler, and why its viscosity must be matched to the operating temperature.""",
    """The scheduler keeps one run queue for each processor. When a thread blocks on a lock or waits for input, the \
kernel saves its registers and selects the runnable thread with the earliest deadline. Migrating a thread to another \
core is expensive, because its working set must be loaded into a cold cache. For this reason the load balancer runs \
only every few milliseconds, and ignores small imbalances. Real-time tasks bypass this mechanism entirely: they always \
preempt ordinary ones, and a runaway loop in one of them can starve the whole system.""",
    """We enrolled 412 adults (mean age 58.3 years; 47% women) at nine hospitals, and randomly assigned them to the \
drug or to placebo for 24 weeks. The primary outcome was the change in systolic blood pressure. The adjusted \
difference between the groups was -6.1 mm Hg (95% CI, -8.4 to -3.8; P<0.001). Adverse events, mostly dizziness and \
nausea, were more frequent with treatment. These findings should be interpreted with caution, since patients with \
chronic kidney disease were excluded and the follow-up was short.""",
    """Let G be a connected graph with n vertices, and suppose that it contains no cycle. We claim that it has exactly \
n - 1 edges. The proof is by induction, and the case n = 1 is trivial. Otherwise, consider a path of maximal length. \
Its endpoint v has degree one, since a second neighbour would either extend the path or close a cycle, which is a \
contradiction. Removing v leaves a smaller graph of the same kind, and the result follows. As a corollary, every such \
graph can be coloured with two colours in O(n) time.""",
    """Enzymes lower the activation energy of a reaction without shifting its equilibrium. The substrate binds in a \
pocket whose shape and charge are determined by the folding of the protein. At low concentrations the rate is \
proportional to the amount of substrate, but it levels off once every active site is occupied. A competitive inhibitor \
resembles the substrate and can be overcome by adding more of it, whereas an allosteric one binds elsewhere on the \
molecule. Cells exploit this to regulate metabolic pathways, such as glycolysis, by feedback.""",
    """## Configuration

The server reads its settings from `/etc/relay/config.yaml` at startup. Environment variables take precedence over the \
file, and command-line flags over both.

- `timeout` (default: 30): seconds to wait before an idle connection is closed.
- `max_retries`: how many times a failed request is sent again, with exponential backoff.

**Note:** since version 3.2, TLS certificates are verified by default. If you use a self-signed certificate, add it to \
the trust store rather than disabling verification. See the migration guide for more information.""",
    """Most earthquakes occur where two plates of the crust are locked together by friction. Strain accumulates for \
decades, and is released within seconds when the fault slips. Compression waves travel fastest and arrive first, so \
the delay before the shear waves indicates the distance to the source. Records from three stations are enough to \
locate it. The magnitude scale is logarithmic: each unit corresponds to about 32 times as much energy. Damage depends \
just as strongly on the local ground, because soft sediments amplify the motion.""",
    """A search engine does not scan its documents for each query. It builds an inverted index in advance, which lists \
for every term the places where it occurs. The text is first split into words and normalised, so that different forms \
of a verb match one another. Results are then ranked by a score that rewards rare terms and penalises long documents. \
Neural networks that map sentences to vectors have improved recall considerably, but they require far more \
computation, and are usually applied only to the top few hundred candidates.""",
    """When a central bank raises its policy rate, the effect reaches prices through several channels. Borrowing \
becomes more expensive, so firms postpone investment and households spend less on housing. The currency tends to \
appreciate, which makes imports cheaper. Bond prices move inversely to yields, and those with long maturities fall the \
most. Economists generally estimate that the full impact on inflation takes 12 to 24 months, although the evidence \
varies considerably across countries and periods.""",
    """Astronomers measure the distance to nearby stars by parallax, the tiny shift in apparent position as the Earth \
travels around the Sun. Beyond a few thousand light-years the angle is too small, and they rely instead on objects of \
known luminosity. The spectrum provides further information: dark absorption lines identify the chemical elements in \
the atmosphere, and their displacement towards longer wavelengths reveals the velocity at which the source is \
receding. Interstellar dust dims and reddens the light, and must be corrected for.""",
    """Replication protects a service against the loss of a machine, at the price of keeping the copies consistent. In \
the usual design one node is elected leader and appends every write to a log. An entry is committed once a majority \
has acknowledged it, so a cluster of five tolerates two failures. Clients should attach a unique identifier to each \
request, because a timeout does not tell them whether the operation was applied. Reading from a follower reduces \
latency, but may return stale values.""",
    """A switching regulator converts one voltage to another by turning a transistor on and off, typically at 500 kHz. \
While the switch is closed, current builds up in an inductor; when it opens, the stored energy flows on into the load. \
The output is therefore set by the duty cycle, which a feedback loop adjusts continuously. A capacitor of at least 22 \
uF should be mounted as close as possible to the input pin. Otherwise the inductance of the traces causes ringing, and \
the board may interfere with nearby radio receivers.""",
    """Soil stores more carbon than the atmosphere and all vegetation combined. Bacteria and fungi decompose dead \
roots and leaves, releasing nitrogen in forms that crops can absorb. Ploughing speeds up this process by exposing \
organic matter to oxygen, and leaves the surface vulnerable to erosion. In long-term field experiments, rotations that \
include legumes needed about a third less fertiliser. The benefit was greatest on sandy sites with low rainfall, and \
was not significant on heavy clay.""",
    """Passwords should never be stored in a form from which they can be recovered. Instead, the application keeps the \
output of a deliberately slow hash function, together with a random salt for each account. An attacker who obtains the \
database must then test every guess separately for every user. Session tokens need similar care: they ought to be \
generated by a cryptographically secure source, sent only over encrypted connections, and revoked when the user logs \
out or the password is changed.""",
    """A catalyst of iron allows nitrogen and hydrogen to combine at about 450 °C and 200 bar. The reaction is \
exothermic, so a lower temperature would favour the product, but the rate would then be impractically slow. Only 15% \
of the mixture is converted in each pass. The ammonia is condensed and removed, and the remaining gas is recycled. \
Sulfur compounds poison the surface, and must be reduced to less than one part per million.""",
    """A renderer first transforms each triangle from the coordinates of its object into those of the camera. Parts \
that lie outside the field of view are clipped, and the rest are converted into fragments, one for each covered pixel. \
A depth buffer records the nearest surface so far, so the geometry can be drawn in any order. Transparent materials \
are the exception: they have to be sorted from back to front. On modern hardware the bottleneck is more often memory \
bandwidth than arithmetic.""",
    """An aircraft's wing produces lift by turning the flow of air downwards. Increasing the angle of attack increases \
the force, up to about fifteen degrees, at which the boundary layer separates from the upper surface and the wing \
stalls. This can happen at any speed. Flaps add curvature and area for take-off and landing, with a large penalty in \
drag. Long, narrow wings are the most efficient, as gliders show, but they are heavier and need more room at the \
gate.""",
    """The Supplier shall notify the Customer in writing within thirty (30) days of becoming aware of any defect. \
Except as provided in Section 8.2, neither party shall be liable for indirect or consequential damages, including loss \
of profits, arising out of this Agreement. Personal data may be processed only for the purposes described in Schedule \
B. If any provision is held to be invalid by a court of competent jurisdiction, the remaining provisions shall \
continue in full force and effect.""",
)

EVERYDAY = (
    """Marta had not meant to stay for dinner. She stood in the hall with her coat on while her brother looked for the \
keys, and by the time he found them, the snow had covered the car.

"You might as well sit down," he said. "There's soup."

"Did you make it?"

"I opened it."

She laughed in spite of herself. It was the first time that they had been alone together since the funeral, and \
neither of them knew quite where to begin.""",
    """The city council voted 7-2 on Tuesday to close Harbor Street to traffic on weekends, despite objections from \
shop owners. "We've heard the concerns, and we will review the figures in six months," Mayor Denise Okafor told \
reporters. The trial, which is expected to cost $340,000, begins on May 3. Police said that collisions in the area had \
doubled since 2019. A spokesman for the Chamber of Commerce declined to comment on whether it would take legal \
action.""",
    """I really wanted to love this vacuum cleaner, but after three weeks I'm sending it back. The battery lasts maybe \
15 minutes (not the 40 they advertise!) and the filter clogs if you so much as look at a dog. To be fair, it's light, \
it's quiet, and customer service got back to me the same day. If you have a small apartment with hard floors it might \
be fine. Otherwise save your money. Two stars.""",
    """Heat the oven to 200°C. Cut the squash into wedges, toss them with olive oil, salt and a teaspoon of cumin, and \
roast for 35 minutes, until the edges are brown. Meanwhile, rinse the lentils and simmer them with a bay leaf. Whisk \
together the yogurt, lemon juice and a crushed clove of garlic. Pile everything on a large plate, scatter over some \
parsley, and serve warm. Leftovers will keep in the fridge for two days.""",
    """By the end of the fourteenth century, Venice controlled a chain of ports that stretched from the Adriatic to \
the Black Sea. Its merchants brought pepper, silk and cotton from Alexandria, and sold them on to Germany and \
Flanders. The republic was governed by a few hundred noble families, who elected a doge for life and then did all they \
could to limit his power. Its decline was slow. Portuguese ships reached India in 1498, but the city remained \
independent until Napoleon arrived.""",
    """Hi Tom,

Thanks for sending over the slides. They look great, although I think we should move the budget to the front, since \
that's what Priya will ask about first. Could we meet on Thursday at 10:30 instead of Wednesday? I have to take my \
daughter to the dentist. Also, do you know if anyone has booked a hotel for Chicago yet?

Best regards,
Helen""",
    """United looked the better side for an hour, and deserved the lead that Silva gave them with a low shot after a \
quick break. Then their captain was sent off, and everything changed. The visitors equalised from the penalty spot, \
hit the post twice, and won it deep into stoppage time. "I'm proud of the players, but we can't keep making the same \
mistakes," the manager said afterwards. They are now fifth, four points behind with six games left to play.""",
    """What do we owe to people who have not been born? They cannot vote, complain or pay us back, and yet almost \
everything we build will be theirs. Some philosophers argue that distance in time matters no more than distance in \
space. Others reply that we know too little about what the future will want. Perhaps the most that we can do is what \
good parents do for their children: leave them healthy, tell them the truth, and keep their choices open.""",
    """The island is best visited in late September, when the crowds have gone and the sea is still warm. Buses run \
hourly from the airport to the old town, where most of the guesthouses are. Don't miss the Saturday market, or the \
walk along the cliffs to the monastery (allow three hours, and bring water). Restaurants rarely open before eight. In \
the evening there is often live music in the square, and nobody will mind if you dance badly.""",
    """Once upon a time there was a little fox who was afraid of the dark. Every night, when his sisters ran off into \
the forest, he hid under his mother's tail. One evening an old owl noticed him. "Why don't you come out and look at \
the moon?" she asked. The fox shook his head. But the owl was patient, and she came back the next night, and the next, \
until at last he put one paw outside.""",
    """The band's third album is their strangest and their best. Recorded in a disused church in Montreal, it swaps \
the loud guitars of their debut for piano, strings and long stretches of near silence. Not every song works, and the \
lyrics can be painfully earnest. But the closing track, a nine-minute letter from the singer to her father, is as \
moving as anything that I have heard this year. A film about its making comes out in the spring.""",
    """If you have trouble sleeping, start by getting up at the same time every day, even on weekends. Here are a few \
other things that can help:

1. Avoid coffee after lunch.
2. Keep your bedroom cool, dark and quiet.
3. Put your phone away an hour before bed.

Regular exercise also makes a difference, and so does spending time outdoors in the morning. Talk to your doctor if \
the problem lasts for more than a month, or affects your work or your relationships.""",
)
