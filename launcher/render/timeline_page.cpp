#include "launcher/render/timeline_page.hpp"

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string_view>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include "launcher/render/clock_text.hpp"
#include "launcher/render/history_summary.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

constexpr std::string_view page_style = R"(
body{font:15px/1.45 system-ui,sans-serif;color:#1d2330;background:#fff;max-width:1100px;margin:24px auto;padding:0 16px}
h1{font-size:22px;margin:0}h2{font-size:16px;margin:22px 0 6px}
p{margin:4px 0}.quiet{color:#5b6472}h1,p,li,summary{overflow-wrap:anywhere}
svg{width:100%;display:block}text{font-size:12px;fill:#5b6472}.troubled{fill:#b3261e;font-weight:600}
.shares{display:flex;height:14px;margin:10px 0 6px;border-radius:3px;overflow:hidden}
.key{margin-right:18px;white-space:nowrap}.key i{display:inline-block;width:11px;height:11px;margin-right:5px}
.use0{fill:#9db7dd;background:#9db7dd}.use1{fill:#3f9c76;background:#3f9c76}
.use2{fill:#eda91f;background:#eda91f}.use3{fill:#8a63c4;background:#8a63c4}
.use4{fill:#d9825f;background:#d9825f}
.absent{fill:#eef0f3}.grid{stroke:#dde1e7}.failure{fill:#b3261e;stroke:#fff}.warning{fill:#1d2330;stroke:#fff}
.series{fill:none;stroke:#2c5fa8;stroke-width:1.6;stroke-linejoin:round}.point{fill:#2c5fa8}
details{border-top:1px solid #dde1e7;padding:6px 0}summary{cursor:pointer}time{color:#5b6472;margin-right:8px}
pre{background:#f5f6f8;padding:8px 10px;margin:6px 0;font-size:13px;white-space:pre-wrap;overflow-wrap:anywhere}
)";

constexpr double page_width = 1100;
constexpr double label_width = 150;
constexpr double plot_width = page_width - label_width - 30;

std::string html_text(std::string_view text, std::size_t longest = 2 * max_line_bytes) {
  std::string safe = printable(text, longest);
  for (const auto& [letter, entity] :
       {std::pair("&", "&amp;"), {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}})
    safe = replaced(safe, letter, entity);
  return safe;
}

bool has_host(const RankSet& hosts, int host) {
  return std::ranges::any_of(hosts.ranges, [&](const RankSet::Range& range) {
    return range.first <= host && host <= range.last;
  });
}

class TimelinePage {
 public:
  TimelinePage(const JobHistory& history, Duration length, bool is_running)
      : history_(history), length_(std::max<Duration>(length, 1ms)), is_running_(is_running) {}

  std::string text(const std::string& id) const {
    const char* const unfinished = is_running_ ? "running" : "end not known";
    const std::string title = fmt::format(
        "Job {}: {}", html_text(id), history_.verdict ? history_.verdict->outcome() : unfinished);
    std::string page = fmt::format(
        "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\"><meta name=\"viewport\" "
        "content=\"width=device-width\">"
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src "
        "'unsafe-inline'\">"
        "<title>{0}</title><style>{1}</style>\n<h1>{0}</h1><p><code>{2}</code></p><p "
        "class=\"quiet\">{3} to {4}, {5}; {6}, {7}</p>\n",
        title, page_style, html_text(history_.command), clock_at(0s, "%F %T"),
        clock_at(length_, "%F %T %Z"), duration_text(length_),
        counted(std::ssize(history_.hosts), "node"),
        counted(history_.attempts.empty() ? 0 : history_.attempts.back().number + 1, "attempt"));
    if (!history_.attempts.empty()) page += shares() + lanes() + charts();
    page += events();
    for (const std::string& unknown : unknowns_of(history_, is_running_))
      page += fmt::format("<p class=\"quiet\">Not known: {}.</p>\n", html_text(unknown));
    return page + "</html>\n";
  }

 private:
  using Sample = JobHistory::Sample;

  double x_of(Duration at) const {
    return label_width +
           plot_width *
               (std::chrono::duration<double>(std::clamp(at, Duration(), length_)) / length_);
  }
  std::string clock_at(Duration at, const char* format) const {
    return local_time_text(history_.started_at + at / 1ms, format);
  }

  std::string shares() const {
    std::string bar;
    std::string keys;
    for (const auto& [use, word] : time_use_words) {
      if (!knows_of(history_, use)) continue;
      const Duration total = history_.time.total(use, length_);
      bar += fmt::format(R"(<div class="use{}" style="flex:{}"></div>)", static_cast<int>(use),
                         total / 1ms);
      keys += fmt::format(R"(<span class="key"><i class="use{}"></i>{} {}</span> )",
                          static_cast<int>(use), word, share_text(total, length_));
    }
    return fmt::format("<h2>Time lost: {}</h2><div class=\"shares\">{}</div><p>{}</p>\n",
                       share_text(history_.time.lost(length_), length_), bar, keys);
  }

  std::string axis(double height, bool has_labels) const {
    constexpr int parts = 5;
    const char* const format = length_ > 20h ? "%b %d %H:%M" : "%T";
    std::string text;
    for (int part = 0; part <= parts; ++part) {
      const Duration at = length_ / parts * part;
      text += fmt::format(R"(<path class="grid" d="M{:.1f} 0v{:.1f}"/>)", x_of(at), height);
      if (has_labels)
        text += fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)", x_of(at),
                            height + 14, part == parts ? "end" : "middle", clock_at(at, format));
    }
    return text;
  }

  // One unit high. The time of spans that were dropped stays blank.
  std::string job_bar() const {
    const std::vector<TimeAccount::Span>& spans = history_.time.spans;
    std::string bar;
    for (std::size_t at = 0; at < spans.size(); ++at) {
      const double left = x_of(spans[at].from);
      const double right = x_of(at + 1 < spans.size() ? spans[at + 1].from : length_);
      bar += fmt::format(R"(<rect class="use{}" x="{:.2f}" width="{:.2f}" height="1"/>)",
                         static_cast<int>(spans[at].use), left, right - left);
    }
    return fmt::format(R"(<defs><g id="job">{}</g></defs>)", bar);
  }

  // The job's bar, greyed out for the attempts that the node had no part in.
  std::string lane(int host, double top, double height) const {
    std::string absences;
    const std::vector<JobHistory::Attempt>& attempts = history_.attempts;
    for (std::size_t at = 0; at < attempts.size(); ++at) {
      if (has_host(attempts[at].hosts, host)) continue;
      const double left =
          x_of(at == 0 ? Duration() : attempts[at - 1].ended.value_or(attempts[at].began));
      while (at + 1 < attempts.size() && !has_host(attempts[at + 1].hosts, host)) ++at;
      const double right = x_of(at + 1 < attempts.size() ? attempts[at + 1].began : length_);
      absences += fmt::format(R"(<rect class="absent" x="{:.2f}" width="{:.2f}" height="1"/>)",
                              left, right - left);
    }
    return fmt::format(
        R"svg(<g class="lane" transform="translate(0 {:.3f}) scale(1 {:.3f})"><title>{}</title><use href="#job"/>{}</g>)svg",
        top, height, html_text(history_.hosts[host]), absences);
  }

  std::string marks(std::optional<int> host, double middle) const {
    std::string text;
    for (std::size_t at = 0; at < history_.notes.size(); ++at) {
      const JobHistory::Note& note = history_.notes[at];
      if (note.host != host) continue;
      text += fmt::format(
          R"(<a href="#note{}"><path class="warning" d="M{:.1f} {:.1f}l5 9h-10z"><title>{}</title></path></a>)",
          at, x_of(note.at), middle - 5, html_text(note.text));
    }
    for (const JobHistory::Attempt& attempt : history_.attempts) {
      if (!attempt.cause || attempt.culprit != host) continue;
      text += fmt::format(
          R"(<a href="#attempt{}"><circle class="failure" cx="{:.1f}" cy="{:.1f}" r="6.5"><title>{}</title></circle></a>)",
          attempt.number, x_of(attempt.ended.value_or(length_)), middle,
          html_text(ending_text(history_, attempt, is_running_)));
    }
    return text;
  }

  // In a large job only the nodes to which something happened have a lane with room for a name.
  std::string lanes() const {
    constexpr int most_named = 32;
    constexpr double lane_height = 20;
    constexpr double crowd_height = 140;
    const int count = static_cast<int>(history_.hosts.size());
    std::set<std::optional<int>> troubled;
    for (const JobHistory::Attempt& attempt : history_.attempts) troubled.insert(attempt.culprit);
    for (const JobHistory::Note& note : history_.notes) troubled.insert(note.host);

    std::string body;
    double top = 0;
    const auto add_row = [&](std::optional<int> host, const std::string& name) {
      body += fmt::format(R"(<text{} x="{}" y="{:.1f}" text-anchor="end">{}</text>)",
                          host && troubled.contains(host) ? R"( class="troubled")" : "",
                          label_width - 10, top + 13, html_text(name, 21));
      body += (host ? lane(*host, top, lane_height - 3) : "") +
              marks(host, top + lane_height / 2 - 1.5) + "\n";
      top += lane_height;
    };
    if (!marks(std::nullopt, 0).empty()) add_row(std::nullopt, "the whole job");
    std::vector<int> crowd;
    for (int host = 0; host < count; ++host) {
      if (count <= most_named || troubled.contains(host)) {
        add_row(host, history_.hosts[host]);
      } else {
        crowd.push_back(host);
      }
    }
    if (!crowd.empty()) {
      body += fmt::format(
          R"(<text x="{}" y="{:.1f}" text-anchor="end">{}</text><g shape-rendering="crispEdges">)",
          label_width - 10, top + crowd_height / 2, counted(std::ssize(crowd), "other node"));
      const double height = crowd_height / static_cast<double>(crowd.size());
      for (const int host : crowd)
        body += lane(host, std::exchange(top, top + height), 1.02 * height);
      body += "</g>";
    }
    return fmt::format(
        "<h2>Nodes</h2><svg role=\"img\" aria-label=\"each node over time\" viewBox=\"0 0 {} "
        "{:.1f}\">{}{}{}</svg>\n"
        "<p class=\"quiet\">A dot is a failure and a triangle a warning; each leads to its "
        "evidence. A grey node had no part in that attempt.</p>\n",
        page_width, top + 22, job_bar(), axis(top + 3, true), body);
  }

  // The line breaks between attempts.
  std::string chart(const char* title, bool cuts_peaks,
                    const std::function<double(const Sample&)>& value_of,
                    const std::function<std::string(double)>& label_of) const {
    constexpr double height = 80;
    constexpr double margin = 8;
    std::vector<double> values;
    for (const Sample& sample : history_.samples) {
      if (value_of(sample) > 0) values.push_back(value_of(sample));
    }
    if (values.empty()) return {};
    std::ranges::sort(values);
    // One stall would flatten every other step.
    const double most =
        cuts_peaks ? std::min(values.back(), 3 * values[values.size() / 2]) : values.back();
    std::string path;
    std::string points;
    std::optional<std::ptrdiff_t> last_attempt;
    for (const Sample& sample : history_.samples) {
      if (value_of(sample) <= 0) continue;
      const auto attempt =
          std::ranges::upper_bound(history_.attempts, sample.at, {}, &JobHistory::Attempt::began) -
          history_.attempts.begin();
      const double y = height - (height - margin) * std::min(value_of(sample) / most, 1.0);
      const bool is_first = std::exchange(last_attempt, attempt) != attempt;
      path += fmt::format("{}{:.1f} {:.1f}", is_first ? 'M' : 'L', x_of(sample.at), y);
      if (is_first)
        points += fmt::format(R"(<circle class="point" cx="{:.1f}" cy="{:.1f}" r="2"/>)",
                              x_of(sample.at), y);
    }
    return fmt::format(
        R"(<h2>{0}</h2><svg role="img" aria-label="{0}" viewBox="0 0 {1} {2}">{3}<path class="grid" d="M{4} {5}h{6}M{4} {7}h{6}"/>)"
        R"(<text x="{8}" y="12" text-anchor="end">{9}</text><text x="{8}" y="{5}" text-anchor="end">0</text><path class="series" d="{10}"/>{11}</svg>)"
        "\n",
        title, page_width, height + 4, axis(height, false), label_width, height, plot_width, margin,
        label_width - 10, (most < values.back() ? "over " : "") + label_of(most), path, points);
  }

  std::string charts() const {
    const auto size = [](double bytes) { return size_text(static_cast<std::uint64_t>(bytes)); };
    const std::string all =
        chart(
            "Step time of the slowest rank", true,
            [](const Sample& each) {
              return std::chrono::duration<double>(each.step_time.value_or(0s)).count();
            },
            [](double seconds) {
              return seconds < 1 ? fmt::format("{:.3g} ms", 1000 * seconds)
                                 : fmt::format("{:.1f} s", seconds);
            }) +
        chart(
            "Memory of the largest rank", false,
            [](const Sample& each) { return static_cast<double>(each.memory); }, size) +
        chart(
            "Memory of the fullest GPU", false,
            [](const Sample& each) { return static_cast<double>(each.gpu_memory); }, size);
    return all.empty() ? "<p class=\"quiet\">No attempt lasted long enough to measure its step "
                         "time or memory.</p>\n"
                       : all;
  }

  std::string entry(const std::string& id, Duration at, const std::string& line,
                    const std::vector<std::string>& details, bool is_open) const {
    std::string evidence;
    for (const std::string& detail : details) evidence += html_text(detail) + "\n";
    return fmt::format("<details id=\"{}\"{}><summary><time>{}</time>{}</summary>{}</details>\n",
                       id, is_open ? " open" : "", clock_at(at, "%b %d %T"), html_text(line),
                       evidence.empty() ? "" : "<pre>" + evidence + "</pre>");
  }

  std::string cause_entry(const std::string& id, Duration at, const std::string& line,
                          const Cause& cause, std::vector<std::string> details,
                          bool is_open) const {
    details.insert(details.begin(), cause.evidence.begin(), cause.evidence.end());
    if (!cause.advice.empty()) details.push_back("advice: " + cause.advice);
    return entry(id, at, line, details, is_open);
  }

  std::string events() const {
    constexpr int most_open = 3;
    std::multimap<Duration, std::string> entries;
    for (const JobHistory::Attempt& attempt : history_.attempts) {
      const Duration end = attempt.ended.value_or(length_);
      if (attempt.resume) {
        const Duration at = std::min(attempt.resume->at, end);
        entries.emplace(
            at,
            entry(fmt::format("resume{}", attempt.number), at,
                  fmt::format("attempt {} {}", attempt.number, attempt.resume->text), {}, false));
      }
      const std::string line = fmt::format("attempt {}, after {}: {}", attempt.number,
                                           duration_text(end - attempt.began),
                                           ending_text(history_, attempt, is_running_));
      entries.emplace(
          end, cause_entry(
                   fmt::format("attempt{}", attempt.number), end, line,
                   attempt.cause.value_or(Cause{}), {"nodes: " + hosts_text(history_, attempt)},
                   attempt.cause && attempt.number + most_open > history_.attempts.back().number));
    }
    for (std::size_t at = 0; at < history_.notes.size(); ++at) {
      const JobHistory::Note& note = history_.notes[at];
      entries.emplace(std::min(note.at, length_ - 1ns),
                      entry(fmt::format("note{}", at), note.at, note.text, note.details, false));
    }
    // A job can also end before its first attempt, or between two.
    if (const std::optional<Verdict>& verdict = history_.verdict;
        verdict && !verdict->succeeded() &&
        (history_.attempts.empty() || history_.attempts.back().cause.value_or(Cause{}).headline !=
                                          verdict->causes.front().headline)) {
      entries.emplace(length_, cause_entry("verdict", length_, verdict->causes.front().headline,
                                           verdict->causes.front(), {}, true));
    }
    std::string text = "<h2>What happened</h2>\n";
    for (const auto& [at, each] : entries) text += each;
    return text;
  }

  const JobHistory& history_;
  Duration length_;
  bool is_running_;
};

}  // namespace

std::string timeline_page(const JobHistory& history, const std::string& id, Duration length,
                          bool is_running) {
  return TimelinePage(history, length, is_running).text(id);
}

}  // namespace ddprun
