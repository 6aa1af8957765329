-- Some waiters from the front of a key's line, without a search through all the others.
-- Input:  key, most
-- Reply:  rows: their ids
local lanes = require('lanes')
local lines = require('lines')
local listing = require('listing')
local reply = require('reply')
local request = require('request')

local key, most = request.input.key, request.input.most
local ids = {}

local function add(id)
  if #ids < most then ids[#ids + 1] = id end
end

for address in pairs(lines.heads(key)) do
  if #ids == most then break end
  for _, entry in ipairs(lines.front(key, address, most)) do
    local mark, id = lines.parse(entry)
    if mark == lines.WAITER then add(id) end
  end
  local standing = listing.lanes_at(key, address, most)
  for _, lane in ipairs(standing) do
    for _, id in ipairs(redis.call('ZRANGE', lanes.members_of(lane.id), 0, math.ceil(most / #standing) - 1)) do
      add(id)
    end
  end
end
return reply.with({rows = reply.list(ids)})
