"""Source code and data to calibrate on. None of it may be among the texts that judge."""

CODE = (
    '''\
import logging
from pathlib import Path

logger = logging.getLogger(__name__)


def load_scores(folder: Path, minimum: float = 0.0) -> dict[str, float]:
    """Read one score from each file, and skip those that are malformed."""
    scores = {}
    for path in sorted(folder.glob("*.txt")):
        try:
            value = float(path.read_text(encoding="utf-8").strip())
        except ValueError as error:
            logger.warning(f"Skipping {path.name}: {error}")
            continue
        if value >= minimum:
            scores[path.stem] = value
    return scores
''',
    """\
export function TodoList({ items, onToggle }) {
  const [word] = useContext(SearchContext);
  const visible = items.filter((item) => item.title.toLowerCase().includes(word));

  if (visible.length === 0) {
    return <p className="empty">Nothing to do!</p>;
  }
  return (
    <ul>
      {visible.map((item) => (
        <li key={item.id} onClick={() => onToggle(item.id)}>{item.title}</li>
      ))}
    </ul>
  );
}
""",
    """\
#include <stdlib.h>
#include <string.h>

/* Returns 0 on success, or -1 if memory runs out. */
int buffer_append(struct buffer *buf, const char *data, size_t len)
{
\tif (buf->used + len > buf->size) {
\t\tchar *grown = realloc(buf->data, 2 * (buf->used + len));
\t\tif (grown == NULL)
\t\t\treturn -1;
\t\tbuf->data = grown;
\t}
\tmemcpy(buf->data + buf->used, data, len);
\tbuf->used += len;
\treturn 0;
}
""",
    """\
CREATE TABLE loans (
    id INTEGER PRIMARY KEY,
    member_id INTEGER NOT NULL REFERENCES members (id),
    due_date DATE,
    title VARCHAR(255)
);

-- Members with more than two overdue books
SELECT m.email, COUNT(*) AS overdue
FROM loans l
LEFT JOIN members m ON m.id = l.member_id
WHERE l.due_date < '2021-06-30'
GROUP BY m.email
HAVING overdue > 2
ORDER BY overdue DESC;
""",
    """\
public class Account {
    private final List<Long> entries = new ArrayList<>();

    /**
     * @param amount in cents
     */
    public void deposit(long amount) {
        if (amount <= 0) {
            throw new IllegalArgumentException("Amount must be positive: " + amount);
        }
        this.entries.add(amount);
    }

    @Override
    public String toString() {
        return String.format("%d entries", entries.size());
    }
}
""",
    """\
class Trie:
    def __init__(self):
        self.children = {}
        self.is_word = False

    def insert(self, word):
        node = self
        for char in word:
            node = node.children.setdefault(char, Trie())
        node.is_word = True


if __name__ == "__main__":
    trie = Trie()
    for i, line in enumerate(open(sys.argv[1])):
        trie.insert(line.rstrip("\\n"))
    print(len(trie.children), "first letters")
""",
    """\
#!/bin/bash
set -e

# Rotate the logs, and restart the service if it has stopped.
for log in /var/log/shop/*.log; do
  if [ "$(wc -c < "$log")" -gt 1048576 ]; then
    gzip -c "$log" > "${log%.log}-$(date +%F).gz"
    echo "rotated $log" >&2
  fi
done
systemctl is-active --quiet shop || sudo systemctl restart shop
curl -s http://localhost:8080/health | grep -q ok
""",
    """\
func (s *Server) handleUser(w http.ResponseWriter, r *http.Request) {
\tid, err := strconv.Atoi(r.URL.Query().Get("id"))
\tif err != nil {
\t\thttp.Error(w, fmt.Sprintf("bad id: %v", err), http.StatusBadRequest)
\t\treturn
\t}
\ts.mu.Lock()
\tdefer s.mu.Unlock()
\tjson.NewEncoder(w).Encode(s.users[id])
}
""",
    """\
<!DOCTYPE html>
<html lang="en">
<head>
  <title>Opening hours</title>
  <style>
    .card { margin: 0 auto; padding: 12px; color: #333; font-size: 1.1em; }
  </style>
</head>
<body>
  <div class="card" id="hours">
    <h1>Visit us</h1>
    <a href="/contact.html"><img src="map.png" alt="Map"></a>
  </div>
</body>
</html>
""",
    """\
import numpy as np
import pandas as pd
import matplotlib.pyplot as plt

df = pd.read_csv("rainfall.csv", parse_dates=["date"])
df = df.dropna(subset=["mm"])

# Fit a straight line to the yearly totals
yearly = df.groupby(df["date"].dt.year)["mm"].sum()
slope, intercept = np.polyfit(yearly.index, yearly.values, 1)
assert not np.isnan(slope)
plt.plot(yearly.index, slope * yearly.index + intercept, label="trend")
plt.show()
""",
    """\
use std::collections::BTreeSet;

#[derive(Debug, Clone)]
pub enum Shape {
    Circle { radius: f64 },
    Square(f64),
}

impl Shape {
    pub fn area(&self) -> Option<f64> {
        let area = match self {
            Shape::Circle { radius } => 3.14159 * radius.powi(2),
            Shape::Square(side) => side * side,
        };
        if area.is_finite() { Some(area) } else { None }
    }
}
""",
    """\
{
  "order": 58213,
  "status": "shipped",
  "paid": true,
  "items": [
    {"sku": "A-17", "quantity": 2, "price": 9.99},
    {"sku": "C-04", "quantity": 1, "price": null}
  ]
}

services:
  db:
    image: postgres:16
    ports:
      - "5432:5432"
    restart: always
""",
)
