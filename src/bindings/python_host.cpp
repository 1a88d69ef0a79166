#include "bindings/python_host.h"

#include "base/error.h"
#include "base/stop_signal.h"
#include "bindings/python_object.h"
#include "parallel/c10d_communicator.h"

namespace onefold {
namespace {

// Through pybind11's conduit, which works although torch was built with another version of pybind11.
std::shared_ptr<Communicator> communicator_of(const py::object& group, Meet meet) {
  void* const backend = py::detail::try_raw_pointer_ephemeral_from_cpp_conduit(group, &c10d_backend_type());
  if (backend == nullptr)
    fail(
        "torch's process group cannot be used from C++; rebuild Onefold with the kind of compiler that built "
        "torch");
  return c10d_communicator(backend, std::move(meet));
}

struct PythonTokenizer final : Tokenizer, PythonObject {
  using PythonObject::PythonObject;

  Encoding encode(const std::string& text, bool add_special_tokens) const override {
    auto [ids, offsets] =
        call<std::pair<TokenIds, decltype(Encoding::offsets)>>("encode", text, add_special_tokens);
    return {std::move(ids), std::move(offsets)};
  }
  Encoding encode_with_breaks(const std::string& text) const override {
    auto [ids, offsets] = call<std::pair<TokenIds, decltype(Encoding::offsets)>>("encode_with_breaks", text,
                                                                                 std::string(kBreak));
    return {std::move(ids), std::move(offsets)};
  }
  std::vector<std::string> token_texts() const override {
    return call<std::vector<std::string>>("token_texts");
  }
  std::map<std::string, TokenId> control_tokens() const override {
    return call<std::map<std::string, TokenId>>("control_tokens");
  }
  std::string decode(std::span<const TokenId> ids, bool keep_special_tokens) const override {
    return call<std::string>("decode", TokenIds(ids.begin(), ids.end()), keep_special_tokens);
  }
  std::map<std::string, TokenId> special_tokens() const override {
    return call<std::map<std::string, TokenId>>("special_tokens");
  }
  std::optional<TokenId> end_token() const override { return call<std::optional<TokenId>>("end_token"); }
  std::optional<TokenId> padding_token() const override {
    return call<std::optional<TokenId>>("padding_token");
  }
  std::map<std::string, TokenId> vocabulary() const override {
    return call<std::map<std::string, TokenId>>("vocabulary");
  }
  std::string fingerprint() const override { return call<std::string>("fingerprint"); }
  bool has_chat_template() const override { return call<bool>("has_chat_template"); }
  std::string render(const Json& variables) const override { return call<std::string>("render", variables); }
};

struct PythonDataFile final : DataFile, PythonObject {
  using PythonObject::PythonObject;

  bool is_table() const override { return call<bool>("is_table"); }
  std::string next_text() override { return call<std::string>("next_text"); }
  std::vector<TableRow> next_rows() override {
    std::vector<TableRow> rows;
    for (auto& [place, json, problem] :
         call<std::vector<std::tuple<std::string, std::string, std::string>>>("next_rows")) {
      rows.push_back({std::move(place), std::move(json), std::move(problem)});
    }
    return rows;
  }
};

struct PythonReward final : RewardFunction, PythonObject {
  using PythonObject::PythonObject;

  std::vector<Verdict> score(const Json& samples) override {
    std::vector<Verdict> verdicts;
    using Fields =
        std::tuple<std::optional<double>, std::string, bool, std::string, decltype(Verdict::extras)>;
    for (auto& [reward, failure, was_cut_short, traceback, extras] :
         call<std::vector<Fields>>("score", samples))
      verdicts.push_back(
          {reward, std::move(failure), was_cut_short, std::move(traceback), std::move(extras)});
    throw_if_stop_requested();
    return verdicts;
  }
  std::string fingerprint() const override { return call<std::string>("fingerprint"); }
};

struct PythonMailbox final : Mailbox, PythonObject {
  using PythonObject::PythonObject;

  Json describe() const override { return call<Json>("describe"); }
  void send(const Json& messages) override { call("send", messages); }
  Json receive(double seconds) override { return call<Json>("receive", seconds); }
};

struct PythonAscendRuntime final : ascend::Runtime, PythonObject {
  using PythonObject::PythonObject;

  int64_t device_count() override { return call<int64_t>("device_count"); }
  std::string obstacle() override { return call<std::string>("obstacle"); }
  void open(int64_t index) override { call("open", index); }
  std::string device_name() override { return call<std::string>("device_name"); }
  int64_t total_memory() override { return call<int64_t>("total_memory"); }
  int64_t free_memory() override { return call<int64_t>("free_memory"); }
  int64_t peak_memory() override { return call<int64_t>("peak_memory"); }
  void empty_cache() override { call("empty_cache"); }
  void synchronize() override { call("synchronize"); }
};

struct PythonGraph final : Graph, PythonObject {
  using PythonObject::PythonObject;

  void replay(const std::vector<Shape>& host_lengths) override { call("replay", host_lengths); }
};

struct PythonGraphPool final : GraphPool, PythonObject {
  using PythonObject::PythonObject;

  std::unique_ptr<Graph> capture(const std::function<void()>& work) override {
    return wrap<PythonGraph>("capture", work);
  }
};

struct PythonImageCodec final : ImageCodec, PythonObject {
  using PythonObject::PythonObject;

  std::string fetch(const std::string& url) override { return call<std::string>("fetch", url); }
  std::pair<int64_t, int64_t> measure(const SharedBytes& encoded) override {
    return call<std::pair<int64_t, int64_t>>("measure", encoded);
  }
  std::string decode(const SharedBytes& encoded, int64_t width, int64_t height) override {
    return call<std::string>("decode", encoded, width, height);
  }
  std::string thumbnail(const SharedBytes& encoded) override {
    return call<std::string>("thumbnail", encoded);
  }
};

struct PythonFiles final : Files, PythonObject {
  using PythonObject::PythonObject;

  fs::path download_model(const std::string& hub, const std::string& repository, bool with_weights) override {
    return call<fs::path>("download_model", hub, repository, with_weights);
  }
  std::vector<fs::path> download_data(const std::string& hub, const std::string& repository) override {
    return call<std::vector<fs::path>>("download_data", hub, repository);
  }
  std::unique_ptr<DataFile> open_data(const fs::path& path, const Json& hints) override {
    return wrap<PythonDataFile>("open_data", path, hints);
  }
  fs::path cache_folder() override { return call<fs::path>("cache_folder"); }
  std::string build() override { return call<std::string>("build"); }
  std::unique_ptr<Tokenizer> load_tokenizer(const fs::path& folder, bool applies_config) override {
    return wrap<PythonTokenizer>("load_tokenizer", folder, applies_config);
  }
  ImageCodec& image_codec() override {
    if (!codec) codec = wrap<PythonImageCodec>("image_codec");
    return *codec;
  }
  std::unique_ptr<RewardFunction> load_reward(const std::string& source, const Json& options) override {
    return wrap<PythonReward>("load_reward", source, options);
  }
  std::unique_ptr<Mailbox> load_environment(const Json& options) override {
    return wrap<PythonMailbox>("load_environment", options);
  }
  std::unique_ptr<Mailbox> open_endpoint(const Json& options) override {
    return wrap<PythonMailbox>("open_endpoint", options);
  }
  Json read_yaml(const fs::path& path) override { return call<Json>("read_yaml", path); }
  std::string to_yaml(const Json& value) override { return call<std::string>("to_yaml", value); }

  Json read_events(const fs::path& path) override { return call<Json>("read_events", path); }

  std::unique_ptr<ImageCodec> codec;
};

struct PythonCluster final : Cluster, PythonObject {
  using PythonObject::PythonObject;

  std::optional<RankPlace> place() override {
    const Json place = call<Json>("describe_place");
    if (place.is_null()) return std::nullopt;
    return RankPlace{place["rank"],          place["ranks"], place["device_index"],
                     place["ranks_on_host"], place["hosts"], place["is_restart"]};
  }
  std::optional<int64_t> hosts() override { return call<std::optional<int64_t>>("hosts"); }
  std::optional<int64_t> ranks_per_host() override { return call<std::optional<int64_t>>("ranks_per_host"); }
  void request_launch(const Json& request) override { call("request_launch", request); }
  void join(double timeout_seconds) override { call("join", timeout_seconds); }
  std::shared_ptr<Communicator> connect(const std::string& name, const Shape& ranks,
                                        const std::string& device) override {
    const auto group = call<py::handle>("connect", name, ranks, device);
    const Meet meet = [this, name](std::optional<int64_t> peer) { call("meet", name, peer); };
    const py::gil_scoped_acquire gil;
    return communicator_of(py::reinterpret_borrow<py::object>(group), device == "npu" ? meet : nullptr);
  }
  Json describe_software() override { return call<Json>("describe_software"); }

  Json run_child(const std::vector<std::string>& arguments, double seconds) override {
    return call<Json>("run_child", arguments, seconds);
  }
};

struct PythonConsole final : Console, PythonObject {
  using PythonObject::PythonObject;

  void emit(const Json& result, const std::string& text) override { call("emit", result, text); }
  void set_exit_status(int status) override { call("set_exit_status", status); }
  void message(const std::string& line) override { call("message", line); }
  void progress(const std::string& unit, int64_t done, int64_t total, const std::string& status) override {
    call("progress", unit, done, total, status);
  }
  void activity(const std::string& text) override { call("activity", text); }
};

struct PythonRunObserver final : RunObserver, PythonObject {
  using PythonObject::PythonObject;

  void check_trackers(const std::vector<std::string>& names) override { call("check_trackers", names); }
  void open(const fs::path& folder, const Json& run) override { call("open", folder, run); }
  void close() override { call("close"); }
  std::string render_report(const Json& summary) override {
    return call<std::string>("render_report", summary);
  }
  void plot_comparison(const Json& figure, const fs::path& path) override {
    call("plot_comparison", figure, path);
  }
  void track(const Json& metrics) override { call("track", metrics); }
  void start_profile() override { call("start_profile"); }
  void stop_profile(const fs::path& trace) override { call("stop_profile", trace); }
};

}  // namespace

void with_host(const py::object& object, const std::function<void(Host&)>& use) {
  PythonFiles files(object.attr("files"));
  PythonCluster cluster(object.attr("cluster"));
  PythonConsole console(object.attr("console"));
  PythonRunObserver observer(object.attr("observer"));
  Host host{files, cluster, console, observer};
  const py::gil_scoped_release without_gil;
  use(host);
}

HostGraphsScope::Source wrap_graphs(py::object host) {
  return [object = std::make_shared<PythonObject>(std::move(host))](const std::string& device) {
    return object->wrap<PythonGraphPool>("graph_pool", device);
  };
}

std::unique_ptr<ascend::Runtime> wrap_ascend_runtime(py::object runtime) {
  return std::make_unique<PythonAscendRuntime>(std::move(runtime));
}

}  // namespace onefold
