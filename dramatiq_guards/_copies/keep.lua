-- Says what to do with each safety copy that a worker keeps, and notes that worker as its keeper.
-- See Keep in __init__.py.
local copies = require('copies')
local old_waiters = require('old_waiters')
local records = require('records')
local request = require('request')
local waiters = require('waiters')

local input, prefix = request.input, request.prefix

-- After the store has lost its data, workers get this long to say which messages they have run.
local HEAD_START = 2000

for _, origin in ipairs(input.discarded or {}) do copies.note_discarded(origin) end
for _, origin in ipairs(input.spent or {}) do copies.restore_spent(origin) end

local epoch = tonumber(redis.call('GET', request.line_prefix .. 'epoch')) or request.now
local is_settled = math.abs(request.now - epoch) >= HEAD_START

local function fate_of(copy)
  local waiter = waiters.find({id = old_waiters.message_id(copy.id, copy.origin), origin = copy.origin})
  local address = waiter and waiter.state ~= 'taken' and records.needs_of(waiter).address
  if address and string.sub(address, 1, #input.broker) ~= input.broker then
    -- The broker has a new name, under which no worker would look for this waiter.
    waiters.remove(waiter)
    return 'send'
  end
  if waiter then
    records.edit(waiter).keeper = request.worker
    return 'keep'
  end
  local fate = old_waiters.fate_of(copy, input.broker_name)
  if fate then return fate end
  if redis.call('ZSCORE', copies.SPENT, copy.origin) then return 'discard' end
  return is_settled and redis.call('EXISTS', prefix .. 'running:' .. copy.origin) == 0 and 'send' or 'ask'
end

local fates = {}
for index, copy in ipairs(input.kept or {}) do fates[index] = fate_of(copy) end
return request.answer({fates = request.list(fates)})
