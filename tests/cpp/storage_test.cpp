#include "base/hash.h"
#include "checkpoint/export.h"
#include "checkpoint/store.h"
#include "data/json_rows.h"
#include "support.h"

namespace onefold::testing {
namespace {

using StorageTest = CpuTest;

Mesh tensor_parallel(int64_t rank, int64_t size) {
  Mesh mesh;
  mesh[Axis::kTensor] = {rank, size};
  return mesh;
}

void save(const fs::path& folder, const Mesh& mesh, const std::vector<StateTensor>& tensors) {
  write_checkpoint(folder, mesh, tensors, {{"step", 3}},
                   [](const fs::path& staging) { write_json(staging / "side.json", 1); });
}

TEST(ShardLayoutTest, SectionsAreDividedOnTheirOwnAndScarceUnitsAreCopied) {
  const ShardLayout fused{.dimension = 0, .unit = 4, .sections = {32, 8, 8}};
  EXPECT_EQ(fused.slices({48, 5}, tensor_parallel(1, 2)), (std::vector<Slice>{{16, 16}, {36, 4}, {44, 4}}));
  EXPECT_EQ(fused.slices({48, 5}, tensor_parallel(1, 4)), (std::vector<Slice>{{8, 8}, {32, 4}, {40, 4}}));
  EXPECT_THROW(fused.slices({48, 5}, tensor_parallel(0, 3)), Failure);
}

TEST_F(StorageTest, InitialWeightsDoNotDependOnTheLayout) {
  const auto whole = tiny_model(Trainable::kNothing);
  const Parameter& key = whole->parameters().at("model.layers.1.self_attn.k_proj.weight");
  Parameters shard({tensor_parallel(3, 4)}, Trainable::kNothing);
  const ops::Weight weight = shard.add(key);
  shard.initialize(ParameterKind::kBase, /*seed=*/1, /*normal_deviation=*/0.3);
  EXPECT_TRUE(weight.value.equal(key.master.narrow(0, 8, 8)));
}

TEST_F(StorageTest, ACheckpointIsReadWholeFromThePiecesOfSeveralRanks) {
  const Tensor whole = normal({5, 12});
  const ShardLayout layout{.dimension = 1, .sections = {8, 4}};
  for (const int64_t rank : {0, 1}) {
    const Mesh mesh = tensor_parallel(rank, 2);
    save(folder / std::to_string(rank), mesh, {{"w", {5, 12}, layout, layout.shard_of(whole, mesh)}});
  }
  const std::string second_file = "rank-00001.safetensors";
  fs::rename(folder / "1/rank-00000.safetensors", folder / "0" / second_file);
  Json manifest = read_json_object(folder / "0/manifest.json");
  Json piece = read_json_object(folder / "1/manifest.json")["tensors"]["w"]["pieces"][0];
  piece["file"] = second_file;
  manifest["tensors"]["w"]["pieces"].push_back(piece);
  manifest["files"][second_file] = file_checksum(folder / "0" / second_file);
  manifest.erase("checksum");
  manifest["checksum"] = Checksum().add(manifest.dump()).hex();
  write_json(folder / "0/manifest.json", manifest);
  EXPECT_TRUE(Checkpoint(folder / "0").read("w").equal(whole));
}

TEST_F(StorageTest, AnyFlippedBitIsCaught) {
  save(folder / "step", {}, {{"w", {3, 2}, {}, normal({3, 2})}});
  for (const auto& entry : fs::directory_iterator(folder / "step")) {
    const std::string original = read_file(entry);
    for (size_t at = 0; at < original.size(); ++at) {
      std::string damaged = original;
      damaged[at] = static_cast<char>(static_cast<uint8_t>(damaged[at]) ^ (1U << (at % 8)));
      File(entry, File::Mode::kCreate).write(damaged);
      EXPECT_THROW(Checkpoint(folder / "step"), DamagedCheckpoint) << entry << " at " << at;
    }
    File(entry, File::Mode::kCreate).write(original);
  }
  EXPECT_EQ(Checkpoint(folder / "step").state()["step"], 3);
}

TEST_F(StorageTest, ANewerFormatIsRefusedRatherThanPassedOver) {
  const CheckpointStore store(folder);
  save(store.path_of(1), {}, {});
  Json manifest{{"format", "onefold-checkpoint"}, {"version", kCheckpointVersion + 1}};
  manifest["checksum"] = Checksum().add(manifest.dump()).hex();
  make_directories(store.path_of(2));
  write_json(store.path_of(2) / "manifest.json", manifest);
  EXPECT_NE(message_of([&] { store.newest_whole(); }).find("upgrade Onefold"), std::string::npos);
}

TEST_F(StorageTest, AFailedSaveLeavesWhatWasThere) {
  save(folder / "step", {}, {});
  EXPECT_THROW(publish_directory(folder / "step", [](const fs::path&) { fail("the disk is full"); }),
               Failure);
  EXPECT_EQ(Checkpoint(folder / "step").state()["step"], 3);
  EXPECT_EQ(std::distance(fs::directory_iterator(folder), {}), 1);
}

TEST_F(StorageTest, ALargeModelIsWrittenInShardsAndReadBack) {
  const auto model = tiny_model(Trainable::kNothing);
  write_model_weights(folder, sources_of(*model, ParameterKind::kBase), /*shard_bytes=*/9000);
  write_json(folder / "config.json", tiny_config());
  EXPECT_GT(std::distance(fs::directory_iterator(folder), {}), 5);
  const Decoder loaded(tiny_spec(), std::nullopt, Trainable::kNothing);
  EXPECT_TRUE(Pretrained(folder).load_into(loaded).empty());
  for (const Parameter& parameter : loaded.parameters())
    EXPECT_TRUE(parameter.master.equal(model->parameters().at(parameter.name).master));
}

TEST_F(StorageTest, ACutOffSafetensorsFileIsRefusedAtAnyLength) {
  write_safetensors(folder / "whole", {TensorSource::of("w", normal({3, 2}))});
  const std::string whole = read_file(folder / "whole");
  for (size_t length = 0; length < whole.size(); ++length) {
    File(folder / "cut", File::Mode::kCreate).write(whole.substr(0, length));
    EXPECT_THROW(TensorFiles().open(folder / "cut"), Refusal) << length;
  }
}

TEST(JsonRowsTest, RowsKnowTheirLinesAndABadOneSpoilsNoOther) {
  const auto rows = parse_json_rows(
      "\xEF\xBB\xBF{\"a\": \"}\\\"\"}\r\n\r\n{\"a\": [1,\n{\"a\": \"x\n[3]\n{\"a\": 123456789012345678901}",
      "f");
  ASSERT_EQ(rows.size(), 4);
  EXPECT_EQ(rows[0].value["a"], "}\"");
  EXPECT_EQ(rows[1].location, "f line 3");
  EXPECT_FALSE(rows[1].problem.empty() || rows[2].problem.empty());
  EXPECT_EQ(rows[3].location, "f line 6");
  EXPECT_EQ(rows[3].value["a"], "123456789012345678901");
}

TEST(JsonRowsTest, AnArrayIsReadRowByRow) {
  const auto rows = parse_json_rows("[\n  {\n \"a\": [\n{}]},\n  {\"a\": -2.5e3}\n]\n", "f");
  ASSERT_EQ(rows.size(), 2);
  EXPECT_EQ(rows[1].location, "f line 5");
  EXPECT_EQ(rows[1].value["a"], -2500);
  EXPECT_THROW(parse_json_rows("[{\"a\": 1},", "f"), Refusal);
  EXPECT_THROW(parse_json_rows("[{\"a\": 1}]\n[{\"a\": 1}]", "f"), Refusal);
}

}  // namespace
}  // namespace onefold::testing
