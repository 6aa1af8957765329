-- Picks waiters whose needs the running code should work out again: the first of each lane and of each lock's
-- line that has gone longest without a review.
-- Input:  address, age: how long ago a review must be, most
-- Reply:  looked_at, and reviews, each with subject, id and origin; and the message of each
local records = require('records')
local reply = require('reply')
local request = require('request')
local reviews = require('reviews')
local timers = require('timers')

local input, now = request.input, request.now
local REVIEWS = reviews.name_of(input.address)
local MOST_BYTES = 500000

local subjects = redis.call('ZRANGEBYSCORE', REVIEWS, '-inf', now - input.age, 'LIMIT', 0, input.most)
-- A review that is dated later than now was made before the store's clock stepped back.
if not subjects[1] then subjects = redis.call('ZRANGEBYSCORE', REVIEWS, now + 1000, '+inf', 'LIMIT', 0, input.most) end

local picked, answer, bytes, looked_at = {}, {''}, 0, 0
for _, subject in ipairs(subjects) do
  if bytes > MOST_BYTES then break end
  local exists, id = reviews.first_of(subject, input.address)
  if exists then redis.call('ZADD', REVIEWS, now, subject) else redis.call('ZREM', REVIEWS, subject) end
  local waiter = exists and id and records.waiters.get(id)
  local body = waiter and redis.call('GET', records.body_name(id))
  if body then
    picked[#picked + 1], answer[#answer + 1] = {subject = subject, id = id, origin = waiter.origin}, body
    bytes = bytes + #body
  elseif exists then
    -- Serving the subject clears away whatever is left of a deleted waiter.
    if id then timers.advance(input.address, subject, now) end
  end
  looked_at = looked_at + 1
end
answer[1] = reply.with({reviews = reply.list(picked), looked_at = looked_at})
return answer
