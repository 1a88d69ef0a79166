#pragma once

#include "data/image_reader.h"

namespace onefold {

// A message of any row format.
struct Message {
  // `where` names it in refusals.
  static Message read(const Json& original, const std::string& where);

  Json value;  // in the one form that chat templates read
  bool is_trained = false;
  bool is_lone_call = false;  // its role was that of a tool call, which belongs to the turn before it
  std::vector<ImageSource> image_parts;  // each has left a tag in the text
};

bool is_list_of_parts(const Json& value);
// Text, a number, or a list of text parts.
std::string text_of(const Json& value, const std::string& where);
// Data sets often keep JSON inside a string.
bool is_wrapped_list(const Json& value);
Json unwrapped(const Json& value, const std::string& where);

}  // namespace onefold
