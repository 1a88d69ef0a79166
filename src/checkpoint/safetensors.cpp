#include "checkpoint/safetensors.h"

#include <array>
#include <bit>

#include "base/error.h"
#include "base/hash.h"
#include "base/json.h"

namespace onefold {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr int64_t kLengthBytes = 8;
constexpr int64_t kLargestHeader = 100'000'000;  // the format's own limit
// One sync of a whole file could take so long that the job seems stuck.
constexpr int64_t kBytesBetweenSyncs = int64_t{1} << 30U;

// Sorted by key: parsing an ordered object takes time that grows with the square of its keys.
using Header = nlohmann::json;

using DTypeCode = std::pair<std::string_view, DType>;
constexpr std::array<DTypeCode, 11> kDTypeCodes{{{"F64", at::kDouble},
                                                 {"F32", at::kFloat},
                                                 {"F16", at::kHalf},
                                                 {"BF16", at::kBFloat16},
                                                 {"F8_E4M3", at::kFloat8_e4m3fn},
                                                 {"I64", at::kLong},
                                                 {"I32", at::kInt},
                                                 {"I16", at::kShort},
                                                 {"I8", at::kChar},
                                                 {"U8", at::kByte},
                                                 {"BOOL", at::kBool}}};

[[noreturn]] void damaged(const File& file, const std::string& problem) {
  refuse("{} is not a whole safetensors file: {}; download or copy it again", file.path().string(), problem);
}

std::string read_header(const File& file) {
  if (file.size() < kLengthBytes) damaged(file, "it has no header");
  int64_t length = 0;
  file.read_at(0, {reinterpret_cast<char*>(&length), sizeof(length)});
  if (length <= 0 || length > file.size() - kLengthBytes) damaged(file, "its header does not fit in it");
  if (length > kLargestHeader) damaged(file, formatted("its header is larger than {} bytes", kLargestHeader));
  std::string header(length, '\0');
  file.read_at(kLengthBytes, header);
  if (nests_too_deeply(header)) damaged(file, "its header nests too deeply");
  return header;
}

// Pickles, and the zip files in which torch keeps them.
void refuse_a_pickle(const File& file) {
  std::string start(std::min(file.size(), kLengthBytes + 1), '\0');
  file.read_at(0, start);
  if (!start.ends_with('{') && (start.starts_with("PK\x03\x04") || start.starts_with('\x80')))
    refuse("{} is a pickle, and those are never loaded; save the model as safetensors", file.path().string());
}

// The library would turn a fraction or a huge number into some integer.
int64_t whole_number(const File& file, const std::string& name, const Header& value) {
  if (!value.is_number_unsigned() || value.get<int64_t>() < 0)
    damaged(file, name + " has an impossible shape or place");
  return value;
}

void check_no_overlap(const File& file, std::vector<std::pair<int64_t, int64_t>> ranges) {
  std::ranges::sort(ranges);
  const auto overlap = [](const auto& first, const auto& second) { return first.second > second.first; };
  if (std::ranges::adjacent_find(ranges, overlap) != ranges.end())
    damaged(file, "two of its tensors overlap");
}

TensorInfo parse_info(const File& file, const std::string& name, const Header& entry) {
  const std::string code = entry.at("dtype");
  const auto* const known = std::ranges::find(kDTypeCodes, code, &DTypeCode::first);
  if (known == kDTypeCodes.end()) {
    refuse("{}: {} has the unsupported dtype {}; use an unquantised model", file.path().string(), name, code);
  }
  TensorInfo info{known->second};
  if (!entry.at("shape").is_array()) damaged(file, name + " has an impossible shape");
  auto bytes = static_cast<int64_t>(c10::elementSize(info.dtype));
  for (const Header& extent : entry["shape"]) {
    info.shape.push_back(whole_number(file, name, extent));
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(1, info.shape.back()), &bytes))
      damaged(file, name + " has an impossible shape");
  }
  return info;
}

}  // namespace

int64_t TensorInfo::bytes() const {
  return c10::multiply_integers(shape) * static_cast<int64_t>(c10::elementSize(dtype));
}

void TensorFiles::open(const fs::path& path) {
  const auto file = std::make_shared<File>(path, File::Mode::kRead);
  refuse_a_pickle(*file);
  const std::string header_text = read_header(*file);
  const int64_t data_start = kLengthBytes + std::ssize(header_text);
  const int64_t data_size = file->size() - data_start;
  try {
    const Header header = Header::parse(header_text);
    if (!header.is_object()) damaged(*file, "its header is no JSON object");
    std::vector<std::pair<int64_t, int64_t>> ranges;
    for (const auto& [name, entry] : header.items()) {
      if (name == "__metadata__") continue;
      const TensorInfo info = parse_info(*file, name, entry);
      const int64_t begin = whole_number(*file, name, entry.at("data_offsets").at(0));
      const int64_t end = whole_number(*file, name, entry.at("data_offsets").at(1));
      if (end < begin || end > data_size) damaged(*file, name + " lies beyond its end");
      if (end > begin) ranges.emplace_back(begin, end);
      if (end - begin != info.bytes()) damaged(*file, name + " has a size that its shape does not match");
      if (!entries_.emplace(name, Entry{info, file, data_start + begin, end - begin}).second) {
        refuse("{} holds {}, which another file holds too; remove the stale file", path.string(), name);
      }
    }
    check_no_overlap(*file, std::move(ranges));
  } catch (const Json::exception& error) {
    damaged(*file, reason_of(error));
  }
}

std::vector<std::string> TensorFiles::names() const { return names_in(entries_); }

Tensor TensorFiles::read(const std::string& name, const Shape& start, const Shape& shape) const {
  const Entry& entry = entries_.at(name);
  if (entry.decode) return entry.decode(start, shape);
  const Shape& whole = entry.info.shape;
  Tensor tensor = at::empty(shape, entry.info.dtype);
  // The box is contiguous in the file from the last dimension on that it cuts.
  int64_t run_bytes = tensor.element_size();
  for (size_t dimension = shape.size(); dimension-- > 0;) {
    run_bytes *= shape[dimension];
    if (shape[dimension] != whole[dimension]) break;
  }
  for (int64_t done = 0; done < byte_count(tensor); done += run_bytes) {
    int64_t offset = entry.offset;
    int64_t stride = tensor.element_size();
    int64_t index = done / tensor.element_size();
    for (size_t dimension = shape.size(); dimension-- > 0;) {
      offset += (start[dimension] + (index % shape[dimension])) * stride;
      index /= shape[dimension];
      stride *= whole[dimension];
    }
    entry.file->read_at(offset,
                        {static_cast<char*>(tensor.data_ptr()) + done, static_cast<size_t>(run_bytes)});
  }
  return tensor;
}

Tensor TensorFiles::read_rows(const std::string& name, Slice rows) const {
  Shape shape = info(name).shape;
  Shape start(shape.size());
  if (!shape.empty()) std::tie(start[0], shape[0]) = std::pair(rows.start, rows.length);
  return read(name, start, shape);
}

void TensorFiles::present_as(const std::string& name, DType dtype, Decode decode) {
  Entry& entry = entries_.at(name);
  entry.info.dtype = dtype;
  entry.decode = std::move(decode);
}

std::string TensorFiles::fingerprint() const {
  constexpr size_t kSampledTensors = 256;
  constexpr int64_t kSampledBytes = 1024;
  Checksum checksum;
  for (size_t index = 0; const auto& [name, entry] : entries_) {
    checksum.add(name);
    if (index++ % ((entries_.size() / kSampledTensors) + 1) != 0) continue;
    std::string bytes(std::min(kSampledBytes, entry.stored_bytes), '\0');
    entry.file->read_at(entry.offset, bytes);
    checksum.add(bytes);
  }
  return checksum.hex();
}

TensorSource TensorSource::of(std::string name, const Tensor& tensor) {
  return {std::move(name), {tensor.scalar_type(), tensor.sizes().vec()}, [tensor](Slice rows) {
            return tensor.narrow(0, rows.start, rows.length);
          }};
}

void TensorSource::for_each_part(const std::function<void(const Tensor&)>& use) const {
  const int64_t values = c10::multiply_integers(info.shape);
  if (values == 0) return;
  const int64_t rows = info.shape.empty() ? 1 : info.shape[0];
  for_each_row_range(rows, values / rows, [&](Slice part) { use(fetch(part)); });
}

std::vector<TensorSource> in_writing_order(std::vector<TensorSource> tensors) {
  std::ranges::stable_sort(tensors, std::greater(),
                           [](const auto& tensor) { return c10::elementSize(tensor.info.dtype); });
  return tensors;
}

std::string write_safetensors(const fs::path& path, std::vector<TensorSource> tensors) {
  tensors = in_writing_order(std::move(tensors));
  Json header{{"__metadata__", {{"format", "pt"}}}};
  int64_t offset = 0;
  for (const auto& [name, info, fetch] : tensors) {
    header[name] = {{"dtype", std::ranges::find(kDTypeCodes, info.dtype, &DTypeCode::second)->first},
                    {"shape", info.shape},
                    {"data_offsets", {offset, offset + info.bytes()}}};
    offset += info.bytes();
  }
  std::string header_text = header.dump();
  header_text.resize(ceil_div(std::ssize(header_text), kLengthBytes) * kLengthBytes, ' ');
  if (std::ssize(header_text) > kLargestHeader)
    fail("{} would list more tensors than safetensors can read", path.string());

  File file(path, File::Mode::kCreate);
  Checksum checksum;
  int64_t unsynced = 0;
  const auto write = [&](std::string_view bytes) {
    file.write(bytes);
    checksum.add(bytes);
    unsynced += std::ssize(bytes);
    if (unsynced < kBytesBetweenSyncs) return;
    file.sync();
    unsynced = 0;
  };
  write(bytes_of(std::vector<int64_t>{std::ssize(header_text)}));
  write(header_text);
  for (const TensorSource& source : tensors) {
    source.for_each_part([&](const Tensor& part) {
      const Tensor host = part.to(at::kCPU, source.info.dtype).contiguous();
      write({static_cast<const char*>(host.const_data_ptr()), host.nbytes()});
    });
  }
  file.sync();
  return checksum.hex();
}

}  // namespace onefold
