"""Source code that a language model is scored on. Nothing may calibrate on it."""

CODE = (
    '''\
def merge_intervals(intervals):
    """Join the intervals that overlap."""
    merged = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return merged
''',
    """\
async function fetchWithRetry(url, attempts = 3) {
  for (let i = 0; i < attempts; i++) {
    const response = await fetch(url);
    if (response.ok) return response.json();
    await new Promise((resolve) => setTimeout(resolve, 2 ** i * 100));
  }
  throw new Error(`Gave up on ${url}`);
}
""",
    """\
-- Customers who spent the most last quarter
SELECT c.name, COUNT(*) AS orders, SUM(o.total) AS spent
FROM customers AS c
JOIN orders AS o ON o.customer_id = c.id
WHERE o.placed_at >= DATE '2023-10-01' AND o.status <> 'cancelled'
GROUP BY c.name
HAVING COUNT(*) > 2
ORDER BY spent DESC;
""",
    """\
struct node { int value; struct node *next; };

/* Reverses a list in place, and returns its new head. */
struct node *reverse(struct node *head)
{
    struct node *previous = NULL;
    while (head != NULL) {
        struct node *next = head->next;
        head->next = previous;
        previous = head;
        head = next;
    }
    return previous;
}
""",
    """\
#!/bin/sh
set -eu
target="${1:?usage: backup DIRECTORY}"
stamp=$(date +%Y-%m-%d)
for folder in notes photos letters; do
    if [ -d "$HOME/$folder" ]; then
        tar -czf "$target/$folder-$stamp.tar.gz" -C "$HOME" "$folder"
    fi
done
""",
    """\
use std::collections::HashMap;

fn count_words(text: &str) -> HashMap<String, usize> {
    let mut counts = HashMap::new();
    for word in text.split_whitespace() {
        *counts.entry(word.to_lowercase()).or_insert(0) += 1;
    }
    counts
}
""",
    """\
@dataclass
class Account:
    owner: str
    balance: int = 0

    def withdraw(self, amount: int) -> None:
        if amount <= 0:
            raise ValueError("amount must be positive")
        if amount > self.balance:
            raise InsufficientFunds(self.owner, amount - self.balance)
        self.balance -= amount
""",
    """\
services:
  web:
    build: .
    ports:
      - "8080:80"
    environment:
      LOG_LEVEL: warning
    depends_on:
      - queue
    restart: unless-stopped
  queue:
    image: redis:7
    volumes:
      - queue-data:/data
volumes:
  queue-data: {}
""",
    """\
func loadSettings(path string) (*Settings, error) {
\tdata, err := os.ReadFile(path)
\tif err != nil {
\t\treturn nil, fmt.Errorf("reading %s: %w", path, err)
\t}
\tvar settings Settings
\tif err := json.Unmarshal(data, &settings); err != nil {
\t\treturn nil, err
\t}
\treturn &settings, nil
}
""",
    """\
<form action="/subscribe" method="post" class="signup">
  <label for="email">Your email address</label>
  <input id="email" name="email" type="email" required>
  <select name="frequency">
    <option value="weekly" selected>Every week</option>
    <option value="monthly">Every month</option>
  </select>
  <button type="submit">Subscribe</button>
</form>
""",
    """\
public static int indexOf(int[] sorted, int wanted) {
    int low = 0, high = sorted.length - 1;
    while (low <= high) {
        int middle = (low + high) >>> 1;
        if (sorted[middle] == wanted) return middle;
        if (sorted[middle] < wanted) low = middle + 1;
        else high = middle - 1;
    }
    return -1;
}
""",
    """\
import pandas as pd

readings = pd.read_csv("river.csv", parse_dates=["time"])
readings = readings.dropna(subset=["level"]).set_index("time")
daily = readings["level"].resample("D").max()
floods = daily[daily > daily.quantile(0.99)]
print(f"{len(floods)} days of high water, the worst on {floods.idxmax():%d %B}")
""",
    """\
{
  "id": 5821,
  "title": "Replace the gutter",
  "done": false,
  "assignee": {"name": "Noor", "team": "maintenance"},
  "tags": ["roof", "urgent"],
  "estimate_hours": 3.5,
  "parent": null,
  "comments": [{"by": "Pavel", "text": "Bring the long ladder."}]
}
""",
    """\
interface Props {
  items: string[];
  onPick: (item: string) => void;
}

export function Picker({ items, onPick }: Props) {
  const [filter, setFilter] = useState("");
  const shown = items.filter((item) => item.includes(filter));
  return <List rows={shown} onSearch={setFilter} onClick={onPick} />;
}
""",
    """\
@pytest.mark.parametrize("text, seconds", [("90s", 90), ("2m", 120), ("1h30m", 5400)])
def test_parse_duration(text, seconds):
    assert parse_duration(text) == seconds


def test_unknown_unit_is_refused():
    with pytest.raises(ValueError, match="unknown unit"):
        parse_duration("3 fortnights")
""",
    """\
template <typename T>
class Channel {
 public:
  void send(T item) {
    std::lock_guard<std::mutex> lock(mutex_);
    items_.push(std::move(item));
    ready_.notify_one();
  }

 private:
  std::mutex mutex_;
  std::condition_variable ready_;
  std::queue<T> items_;
};
""",
)
