// Walks a step's parameters and gradients, and remembers what Python has said about each parameter,
// so that a steady step runs no Python code for any of them.
#pragma once

#include <unordered_map>
#include <vector>

#include "paddle/compat/python.h"
#include "paddle/eager/prefetch_list.h"

namespace paddle_moe {

// What the lists hold.
enum class Source : int {
  kPairs,       // (parameter, gradient or None)
  kParameters,  // whose gradient is main_grad where there is one
};

// Notices when a parameter's attributes change, or another object takes its address.
class AttributeSnapshot {
 public:
  explicit AttributeSnapshot(PyObject* parameter) : parameter_(parameter) {}

  PyObject* parameter() const { return parameter_; }
  PyObject* main_grad() const { return main_grad_; }
  PyObject* reference() const { return reference_.ptr(); }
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
const paddle::Tensor* find_gradient(const AttributeSnapshot& attributes);

// An Answer is made from what `ask(parameter, group)` returns, and has is_stale(parameter).
template <class Answer, int kPrefetches>
class ParameterCache {
 public:
  struct Visit {
    PyObject* parameter;
    const paddle::Tensor& gradient;
    Answer& answer;
    size_t group;
    PrefetchList<kPrefetches>& prefetches;  // for the visitor to add what it reads
  };

  // Calls begin(), and then visit(Visit) for everything with a gradient, in order. Python code can
  // change anything, so after a pass that had to ask, it begins again.
  template <class Begin, class Visitor>
  void walk(const py::list& groups, Source source, const py::function& ask, Begin begin,
            Visitor visit) {
    if (entries_.size() > 2 * living_ + 64) drop_dead();
    for (int attempt = 0; attempt < 8; ++attempt) {
      begin();
      if (pass(groups, source, ask, visit)) return;
    }
    throw std::runtime_error(
        "The parameters keep changing while they are read. Do not change them in the functions "
        "given to the clip or the optimizer.");
  }

  size_t missing() const { return missing_; }  // how many of the last walk had no gradient

  template <class Body>
  void for_each_answer(Body body) const {
    for (const Entry& entry : entries_) {
      if (entry.answer) body(*entry.answer);
    }
  }

  void forget() {
    for (Entry& entry : entries_) entry.answer.reset();
  }

 private:
  struct Entry {
    AttributeSnapshot attributes;
    std::optional<Answer> answer;
    PrefetchList<kPrefetches> prefetches;
  };

  template <class Visitor>
  bool pass(const py::list& groups, Source source, const py::function& ask, Visitor& visit) {
    constexpr size_t kAhead = 48 / kPrefetches + 1;
    missing_ = 0;
    bool asked = false;
    size_t guess = 0;
    for (size_t group = 0; group < groups.size(); ++group) {
      const py::list items = groups[group];
      for (Py_ssize_t index = 0; index < PyList_GET_SIZE(items.ptr()); ++index) {
        if (guess + kAhead < entries_.size()) entries_[guess + kAhead].prefetches.prefetch();
        PyObject* item = PyList_GET_ITEM(items.ptr(), index);
        Pair pair = source == Source::kPairs ? unpack_pair(item) : Pair{item, nullptr};
        const size_t slot = find(pair.parameter, guess);
        guess = slot + 1;
        Entry& entry = entries_[slot];
        if (entry.attributes.refresh()) entry.answer.reset();
        if (source != Source::kPairs) pair.gradient = find_gradient(entry.attributes);
        if (!pair.gradient) {
          ++missing_;
        } else if (!entry.answer || entry.answer->is_stale(pair.parameter)) {
          const auto parameter = py::reinterpret_borrow<py::object>(pair.parameter);
          Answer answer(ask(parameter, group));
          Entry& same = entries_[find(pair.parameter, slot)];
          same.attributes.refresh();
          same.answer = std::move(answer);
          asked = true;
        } else if (!asked) {
          start_prefetches(entry.prefetches, item, pair);
          visit(Visit{pair.parameter, *pair.gradient, *entry.answer, group, entry.prefetches});
        }
      }
    }
    return !asked;
  }

  static void start_prefetches(PrefetchList<kPrefetches>& prefetches, PyObject* item,
                               const Pair& pair) {
    prefetches.clear();
    PyObject** dict = attributes_slot(pair.parameter);
    const bool is_pair = item != pair.parameter;
    if (is_pair) prefetches.add(item);
    if (!is_pair) prefetches.add(as_tensor(item)->get_autograd_meta());
    prefetches.add(pair.parameter);
    prefetches.add(dict);
    prefetches.add(dict ? *dict : nullptr);
    prefetches.add(pair.gradient);
  }

  size_t find(PyObject* parameter, size_t guess) {
    if (guess < entries_.size() && entries_[guess].attributes.parameter() == parameter)
      return guess;
    const auto [found, is_new] = slots_.try_emplace(parameter, entries_.size());
    if (is_new) entries_.push_back({AttributeSnapshot(parameter), std::nullopt, {}});
    return found->second;
  }

  void drop_dead() {
    std::vector<Entry> all = std::move(entries_);
    entries_.clear();
    slots_.clear();
    for (Entry& entry : all) {
      if (entry.attributes.is_dead()) continue;
      slots_[entry.attributes.parameter()] = entries_.size();
      entries_.push_back(std::move(entry));
    }
    living_ = entries_.size();
  }

  std::vector<Entry> entries_;
  std::unordered_map<PyObject*, size_t> slots_;
  size_t missing_ = 0;
  size_t living_ = 0;
};

}  // namespace paddle_moe
