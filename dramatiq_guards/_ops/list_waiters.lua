-- One page of an address's waiters, oldest first. It reads no message.
-- Input:  address, cursor, and keys: if given, only the waiters that need one of these keys or scopes
-- Reply:  cursor, examined, and rows: their ids
local ages = require('ages')
local listing = require('listing')
local overrides = require('overrides')
local records = require('records')
local reply = require('reply')
local request = require('request')

local input, PAGE = request.input, 100

local function is_wanted(key)
  for _, wanted in ipairs(input.keys) do
    if key == wanted or overrides.scope_of(key) == wanted then return true end
  end
  return false
end

local function needs_wanted_key(id)
  local waiter = records.waiters.get(id)
  for _, key in ipairs(waiter and listing.keys_of(waiter) or {}) do
    if is_wanted(key) then return true end
  end
  return false
end

-- Decoding is most of the cost. So a waiter is decoded only if a wanted key occurs in its JSON, or in its lane's.
local function those_that_need_keys(ids)
  local spellings, found, lane_mentions = {}, {}, {}
  -- Without its closing quote, a scope also matches the keys in it.
  for index, key in ipairs(input.keys) do spellings[index] = string.sub(cjson.encode(key), 1, -2) end

  local function mentions_key(text)
    for index = 1, text and #spellings or 0 do
      if string.find(text, spellings[index], 1, true) then return true end
    end
    return false
  end

  for index, text in ipairs(redis.call('HMGET', records.waiters.hash, unpack(ids))) do
    local lane = text and string.match(text, '"lane": ?"([^"]+)')
    if lane and lane_mentions[lane] == nil then
      lane_mentions[lane] = mentions_key(redis.call('HGET', records.lanes.hash, lane))
    end
    if (lane and lane_mentions[lane] or mentions_key(text)) and needs_wanted_key(ids[index]) then
      found[#found + 1] = ids[index]
    end
  end
  return found
end

local start = input.cursor == '0' and '-' or '(' .. input.cursor
local entries, ids = redis.call('ZRANGEBYLEX', ages.name_of(input.address), start, '+', 'LIMIT', 0, PAGE), {}
for index, entry in ipairs(entries) do ids[index] = ages.id_in(entry) end
if input.keys and ids[1] then ids = those_that_need_keys(ids) end
return reply.with({cursor = entries[PAGE] or '0', examined = #entries, rows = reply.list(ids)})
