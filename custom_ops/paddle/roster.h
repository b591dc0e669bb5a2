// Walks a step's parameters and gradients, and remembers what Python has said about each parameter,
// so that a steady step runs no Python code for any of them.
#pragma once

#include <unordered_map>
#include <vector>

#include "paddle/python.h"
#include "paddle/trail.h"

namespace paddle_moe {

// What the lists hold.
enum class Source : int {
  kPairs,           // (parameter, gradient or None)
  kMainGradFirst,   // parameters; the gradient is main_grad where there is one
  kPlainGradFirst,  // parameters; main_grad only stands in for a missing gradient
};

// Notices when a parameter's attributes change, or another object takes its address.
class Watch {
 public:
  explicit Watch(PyObject* parameter) : parameter_(parameter) {}

  PyObject* parameter() const { return parameter_; }
  PyObject* main_grad() const { return main_grad_; }
  bool is_dead() const;

  // True if anything but main_grad has changed since the last call.
  bool refresh() {
    PyObject* dict = attributes_of(parameter_);
    return (!dict || version_of(dict) != version_) && compare_and_copy(dict);
  }

 private:
  bool compare_and_copy(PyObject* dict);

  PyObject* parameter_;
  uint64_t version_ = 0;
  PyObject* main_grad_ = nullptr;  // borrowed from the dict at that version
  py::object reference_;           // weak, where the parameter allows it
  std::vector<py::object> keys_and_values_;
};

// Borrowed from the list. `gradient` is null for None.
struct Pair {
  PyObject* parameter;
  const paddle::Tensor* gradient;
};
Pair unpack_pair(PyObject* item);
const paddle::Tensor* find_gradient(const Watch& watch, Source source);

// A Note is made from what `ask(parameter, group)` returns, and has is_stale().
template <class Note, int kTrailLength>
class Roster {
 public:
  struct Visit {
    PyObject* parameter;
    const paddle::Tensor& gradient;
    Note& note;
    size_t group;
    Trail<kTrailLength>& trail;  // for the visitor to add what it reads
  };

  // Calls begin(), and then visit(Visit) for everything with a gradient, in order. Python code can
  // change anything, so after a pass that had to ask, it begins again.
  template <class Begin, class Visitor>
  void walk(const py::list& groups, Source source, const py::function& ask, Begin begin,
            Visitor visit) {
    if (members_.size() > 2 * living_ + 64) drop_dead();
    for (int attempt = 0; attempt < 8; ++attempt) {
      begin();
      if (pass(groups, source, ask, visit)) return;
    }
    throw std::runtime_error(
        "The parameters keep changing while they are read. Do not change them in the functions "
        "given to the clip or the optimizer.");
  }

  size_t missing() const { return missing_; }  // how many of the last walk had no gradient

  void forget() {
    for (Member& member : members_) member.note.reset();
  }

 private:
  struct Member {
    Watch watch;
    std::optional<Note> note;
    Trail<kTrailLength> trail;
  };

  template <class Visitor>
  bool pass(const py::list& groups, Source source, const py::function& ask, Visitor& visit) {
    constexpr size_t kAhead = 48 / kTrailLength + 1;
    missing_ = 0;
    bool asked = false;
    size_t guess = 0;
    for (size_t group = 0; group < groups.size(); ++group) {
      const py::list items = groups[group];
      for (Py_ssize_t index = 0; index < PyList_GET_SIZE(items.ptr()); ++index) {
        if (guess + kAhead < members_.size()) members_[guess + kAhead].trail.prefetch();
        PyObject* item = PyList_GET_ITEM(items.ptr(), index);
        Pair pair = source == Source::kPairs ? unpack_pair(item) : Pair{item, nullptr};
        const size_t slot = find(pair.parameter, guess);
        guess = slot + 1;
        Member& member = members_[slot];
        if (member.watch.refresh()) member.note.reset();
        if (source != Source::kPairs) pair.gradient = find_gradient(member.watch, source);
        if (!pair.gradient) {
          ++missing_;
        } else if (!member.note || member.note->is_stale()) {
          const auto parameter = py::reinterpret_borrow<py::object>(pair.parameter);
          Note note(ask(parameter, group));
          Member& same = members_[find(pair.parameter, slot)];
          same.watch.refresh();
          same.note = std::move(note);
          asked = true;
        } else if (!asked) {
          start_trail(member.trail, item, pair);
          visit(Visit{pair.parameter, *pair.gradient, *member.note, group, member.trail});
        }
      }
    }
    return !asked;
  }

  static void start_trail(Trail<kTrailLength>& trail, PyObject* item, const Pair& pair) {
    trail.clear();
    PyObject** dict = _PyObject_GetDictPtr(pair.parameter);
    const bool is_pair = item != pair.parameter;
    if (is_pair) trail.add(item);
    if (!is_pair) trail.add(as_tensor(item)->get_autograd_meta());
    trail.add(pair.parameter);
    trail.add(dict);
    trail.add(dict ? *dict : nullptr);
    trail.add(pair.gradient);
  }

  size_t find(PyObject* parameter, size_t guess) {
    if (guess < members_.size() && members_[guess].watch.parameter() == parameter) return guess;
    const auto [found, is_new] = slots_.try_emplace(parameter, members_.size());
    if (is_new) members_.push_back({Watch(parameter), std::nullopt, {}});
    return found->second;
  }

  void drop_dead() {
    std::vector<Member> all = std::move(members_);
    members_.clear();
    slots_.clear();
    for (Member& member : all) {
      if (member.watch.is_dead()) continue;
      slots_[member.watch.parameter()] = members_.size();
      members_.push_back(std::move(member));
    }
    living_ = members_.size();
  }

  std::vector<Member> members_;
  std::unordered_map<PyObject*, size_t> slots_;
  size_t missing_ = 0;
  size_t living_ = 0;
};

}  // namespace paddle_moe
