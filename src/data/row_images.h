#pragma once

#include "data/conversation.h"

namespace onefold {

bool is_image_key(std::string_view key);

// Those under the row's "images" or "image".
Images listed_images(Fields& row, const ImageReader& reader);
// Gives each of the conversation's tags its image, from a typed part or from the row's list.
void add_images(Fields& row, const ImageReader& reader, Conversation& conversation);
// For a row whose format has no place for them.
void refuse_unread_images(const Fields& row);

// With a note in place of each image that it holds itself.
Json without_embedded_images(Json row);

}  // namespace onefold
